import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pyllama
from tests.components import require_module

ROOT = Path(__file__).parents[1]


def test_imports_go_one_way(monkeypatch):
    lint_imports = require_module("importlinter.cli").lint_imports
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)  # it mutes our loggers
    assert lint_imports(no_cache=True) == 0


@pytest.mark.parametrize("module", ["", ".bindgen", ".ownership", ".stores", ".hub", ".cli"])
def test_it_imports_with_no_native_library(module):
    script = f"import sys; sys.modules['_pyllama_native'] = None; import pyllama{module}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_session_and_engine_use_only_what_a_user_could():
    """They import only exported names from the core, and touch only their own private ones."""
    package = ROOT / "pyllama"
    files = [package / "session.py", *package.glob("engine/*.py"), *package.glob("generation/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    imported = {
        alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pyllama.core")
        for alias in node.names
    }
    assert imported - set(pyllama.__all__) == {"MAX_SEQUENCES"}  # a documented limit
    foreign = {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) != "self"
    }
    assert foreign == {"completion._stream"}


def test_every_exported_name_loads():
    assert all(getattr(pyllama, name) for name in pyllama.__all__)
    assert set(pyllama._MODULES) <= set(pyllama.__all__)
