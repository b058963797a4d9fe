"""Runs one module of programs/, in the environment of `make test-integrations`.

    python -m tests.integrations.run pyllama|original MODULE MODELS_AS_JSON FOLDER

It writes NAME.json into the folder for each program, with its "result" or its "error".
"""

import importlib.util
import inspect
import json
import multiprocessing
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

_PATIENCE = 120


def run(program, models, path):
    try:
        outcome = json.dumps({"result": program(models)}, default=float)
    except Exception:
        outcome = json.dumps({"error": traceback.format_exc()})
    path.write_text(outcome, "utf-8")


def main(package, module_name, models, folder):
    has_original = importlib.util.find_spec("llama_cpp") is not None
    assert has_original == (package == "original"), "the wrong package would be tested"
    if package == "pyllama":
        importlib.import_module("pyllama.llama_cpp").install()
    module, models = importlib.import_module(module_name), SimpleNamespace(**json.loads(models))
    for name, program in inspect.getmembers(module, inspect.isfunction):
        if name.startswith("_") or program.__module__ != module_name:
            continue
        path = Path(folder, f"{name}.json")
        if package != "pyllama" and hasattr(program, "here_only"):
            path.write_text("{}", "utf-8")
            continue
        # A process for each, so that a crash or a hang is that program's alone. It is forked,
        # because these libraries take longer to import than most programs take to run.
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(program, models, path)
        )
        child.start()
        child.join(_PATIENCE)
        if (status := child.exitcode) != 0:
            child.kill()
            error = "it hung" if status is None else f"its process ended with status {status}"
            path.write_text(json.dumps({"error": error}), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
