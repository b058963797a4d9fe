"""What a test needs from outside the project."""

import importlib
import os
import shutil
from pathlib import Path

import pytest


def missing(reason):
    """Skip the test; in CI, where everything is installed and a skip would hide it, fail."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI is set", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing(f"the package {error.name} is not installed")


def require_program(name):
    fetched = Path(__file__).parents[1] / ".cache/redis/bin"  # by `make test`
    return (
        shutil.which(name)
        or shutil.which(name, path=fetched)
        or missing(f"{name} is not installed")
    )


def require_header(name, package):
    path = Path("/usr/include", name)
    return path if path.exists() else missing(f"{path} is not there; Debian's {package} has it")


def converted(name):
    path = Path(__file__).parents[1] / f".cache/models/{name}.gguf"
    return path if path.exists() else missing(f"{path} is not there; `make test-real` converts it")


def converter_python():
    """The Python that has torch and transformers."""
    path = Path(__file__).parents[1] / ".cache/converter/bin/python"
    return path if path.exists() else missing(f"{path} is not there; `make test-real` installs it")


def npm_packages(name, target):
    path = Path(__file__).parents[1] / ".cache" / name
    is_there = (path / ".installed").exists()
    return path if is_there else missing(f"{path} is not there; `make {target}` installs it")


def whisper_prefix():
    return _for_whisper("whisper/include/whisper.h").parents[1]


def whisper_model():
    return _for_whisper("models/whisper-tiny.bin")


def _for_whisper(name):
    path = Path(__file__).parents[1] / ".cache" / name
    return path if path.exists() else missing(f"{path} is not there; `make test-whisper` makes it")
