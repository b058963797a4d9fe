import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pyllama
from tests.components import require_module

ROOT = Path(__file__).parents[1]
MODULES = sorted((ROOT / "pyllama").rglob("*.py"))


def test_imports_go_one_way(monkeypatch):
    lint_imports = require_module("importlinter.cli").lint_imports
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)  # it mutes our loggers
    assert lint_imports(no_cache=True) == 0


@pytest.mark.parametrize("module", ["", ".bindgen", ".ownership", ".stores", ".hub", ".cli"])
def test_it_imports_with_no_native_library(module):
    script = f"import sys; sys.modules['_pyllama_native'] = None; import pyllama{module}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_underscore_means_private_to_what_encloses_it():
    """Ruff checks private attributes. This checks private modules, and the names in modules."""
    parts = {part for path in MODULES for part in path.relative_to(ROOT).with_suffix("").parts}
    assert {part for part in parts if part.startswith("_")} == {"_support", "__init__", "__main__"}
    imported = [
        f"{path.name}: {alias.name}"
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pyllama")
        for alias in node.names
        if alias.name.startswith("_")
    ]
    assert imported == []


def test_what_differs_between_operating_systems_is_in_one_place():
    specific = re.compile(
        r"^\s*(?:import|from) (?:fcntl|resource)\b|register_at_fork|sys\.platform|/proc\b", re.M
    )
    folders = {path.parent for path in MODULES if specific.search(path.read_text("utf-8"))}
    assert folders == {ROOT / "pyllama/_support/system"}


def test_the_system_modules_import_without_posix():
    script = (
        "import os, sys; del os.register_at_fork; sys.modules.update(fcntl=None, resource=None)\n"
        "from pyllama._support.system import fork, machine, shared_libraries\n"
        "import pyllama.ownership; assert machine.lockable_memory() is None"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_filelock_is_imported_with_the_directory_store_and_not_before():
    """Imported at the first write, it could register its hooks during another thread's fork."""
    script = (
        "import sys; from pyllama import Engine; assert 'filelock' not in sys.modules\n"
        "from pyllama.stores import DirectoryStore; assert 'filelock' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_package_has_its_tests():
    packages = {path.parent.name.lstrip("_") for path in ROOT.glob("pyllama/*/__init__.py")}
    assert packages <= {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}


def test_every_exported_name_loads():
    assert all(getattr(pyllama, name) for name in pyllama.__all__)


def test_a_type_checker_knows_the_parameters_and_the_pointers(tmp_path):
    program = """
        import pyllama
        from pyllama.raw import lib
        from pyllama.raw.types import llama_context_p

        def size(ctx: llama_context_p) -> int:
            return lib.llama_n_ctx(ctx)

        model = pyllama.Model("a.gguf", use_mmap=False)
        with pyllama.Context(model, n_batch=8).pointer() as raw, model.pointer() as weights:
            size(raw)
            size(weights)  # wrong
        pyllama.Session(model, n_threads=1), pyllama.Engine(model, n_ubatch=8)
        pyllama.Model("a.gguf", use_map=False)  # wrong
        pyllama.Context(model, n_thread=1)  # wrong
        pyllama.Session(model, n_thread=1)  # wrong
        pyllama.Session(model, n_batch="8")  # wrong
        pyllama.Engine(model, kv_unified=False)  # wrong
    """.replace("\n        ", "\n")
    found, _, _ = require_module("mypy.api").run(["--config-file=", "--strict", "-c", program])
    flagged = {int(line.split(":")[1]) for line in found.splitlines() if ": error:" in line}
    assert flagged == {n for n, line in enumerate(program.split("\n"), 1) if "# wrong" in line}
