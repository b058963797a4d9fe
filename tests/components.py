"""What a test needs from outside the project."""

import importlib
import os
import shutil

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
    return shutil.which(name) or missing(f"{name} is not installed")
