"""The libraries live in an environment of their own, which has neither package.

Each run gets a folder of links on its `PYTHONPATH`, to pyllama's native module or to the original.
"""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from tests.components import converted, missing

ROOT = Path(__file__).parents[2]
_PYTHON = ROOT / ".cache/integrations/bin/python"
_NO_REPORTING = {
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "HAYSTACK_AUTO_TRACE_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


def _parts_of(package):
    if package == "original":
        return list(ROOT.glob(".cache/peer/lib/*/site-packages/llama_cpp*"))
    native = Path(importlib.util.find_spec("_pyllama_native").submodule_search_locations[0])
    return [native, *native.parent.glob("pyllama_ffi-*.dist-info"), ROOT / "pyllama"]


@pytest.fixture(scope="session")
def python_with(tmp_path_factory):
    """Runs that environment's Python with "pyllama" or with the "original"."""
    if not _PYTHON.exists() or not _parts_of("original"):
        missing("the libraries are not there; `make test-integrations` installs them")

    def run(package, *arguments, cwd, **variables):
        links = tmp_path_factory.mktemp(package)
        for part in (*_parts_of(package), ROOT / "tests"):
            (links / part.name).symlink_to(part)
        # The rest of the environment is left out, since it may hold keys that turn tracing on.
        kept = {
            name: os.environ[name] for name in ("PATH", "OMP_WAIT_POLICY") if name in os.environ
        }
        own = {"PYTHONPATH": str(links), "HOME": str(tmp_path_factory.mktemp("home"))}
        return subprocess.run(
            [_PYTHON, "-P", *map(str, arguments)],
            cwd=cwd,
            env=kept | own | _NO_REPORTING | variables,
            capture_output=True,
            text=True,
            errors="replace",
        )

    return run


@pytest.fixture(scope="session")
def models(f16_path):
    names = {
        "embedder": "all-minilm-l6-v2-f16",
        "vision": "smolvlm-256m-instruct-f16",
        "projector": "mmproj-smolvlm-256m-instruct-f16",
    }
    return {"chat": str(f16_path)} | {role: str(converted(name)) for role, name in names.items()}
