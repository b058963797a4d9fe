"""A pytest plugin with which llama-cpp-python's own tests run as they are, on local models."""

import importlib
import json
import os
import sys
import types

import huggingface_hub


def pytest_configure():
    if os.environ["LLAMA_PACKAGE"] == "pyllama":
        _install_with_private_names(importlib.import_module("pyllama.llama_cpp"))
    stand_ins = json.loads(os.environ["STAND_IN_MODELS"])
    huggingface_hub.hf_hub_download = lambda repo_id, filename: stand_ins[repo_id]


def _install_with_private_names(package):
    """The file with most of the tests imports a private module, of which one test makes use.

    Many others check two private attributes, to be sure which kind of model they were given.
    """
    package.install()
    package._internals = sys.modules["llama_cpp._internals"] = types.ModuleType("_internals")
    for kind in ("recurrent", "hybrid"):
        is_kind = getattr(importlib.import_module("pyllama.checked").lib, f"llama_model_is_{kind}")

        def read(llama, is_kind=is_kind):
            with llama._runtime.model.pointer() as model:
                return bool(is_kind(model))

        setattr(package.Llama, f"_is_{kind}", property(read))
