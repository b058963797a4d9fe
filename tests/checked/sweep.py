"""Calls each function with valid handles, and with each boundary value in turn for the rest.

    python -m tests.checked.sweep cffi|ctypes FOLDER [PATTERN...]

FOLDER has the files that `write_files` makes. It prints JSON: the failures, the functions for which
it has no arguments, and the number of calls.
"""

import contextlib
import fnmatch
import json
import logging
import mmap
import os
import shutil
import sys
from pathlib import Path

from pyllama.bindgen import model as c
from pyllama.bindgen import read_headers
from pyllama.bindgen.checks.matching import parameters_of, struct_name, target_of
from pyllama.bindgen.checks.pieces import integer_range
from pyllama.bindgen.python_text import python_type
from pyllama.raw import build
from tests.checked import bindings
from tests.checked.world import FLOATS, REFUSALS, NoValue, World, boundaries, in_child
from tests.models import KINDS, write_lora, write_model
from tests.pictures import write_vision_pair


def write_files(folder):
    for kind in KINDS:
        write_model(folder / f"{kind}.gguf", kind)
    write_lora(folder / "lora.gguf", folder / "plain.gguf")
    for path, name in zip(
        write_vision_pair(folder, "gemma3"), ("vision", "projector"), strict=True
    ):
        shutil.copyfile(path, folder / f"{name}.gguf")
    bindings.write_ctypes_module(folder)
    return folder


def start(backend, folder):
    """The binding, the model of its headers, and its functions."""
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or ggml starts a debugger on each abort
    os.chdir(folder)  # Some functions write a file of whatever name they are given.
    logging.disable()
    binding, headers = (
        bindings.load(backend, Path(folder, "checked_llama.py")),
        read_headers(build.prefix),
    )
    functions = [each for each in headers.all(c.Function) if hasattr(binding.lib, each.name)]
    return binding, headers, functions


def variations(world, function):
    """For each call to make, the parameter to change, its field if any, and the value."""
    yield None, None, None
    for name, ctype in parameters_of(function).items():
        target = target_of(ctype)
        struct = world.records.get(struct_name(target or ctype))
        yield from ((name, None, value) for value in _values(ctype))
        if target and not isinstance(target, c.Signature):
            yield name, None, "null"
            if not struct and target != c.Builtin("char", const=True):
                yield name, None, "short"
        if target == c.Builtin("char", const=True):
            yield from ((name, None, text) for text in (b"", b"\xff\xfe %s %n"))
        is_handle = struct and target and hasattr(world, f"_{struct.name}")
        for field in struct.members if struct and not is_handle else ():
            yield from ((name, field.name, value) for value in _values(field.type))
            if target_of(field.type) and not isinstance(target_of(field.type), c.Signature):
                yield name, field.name, "null"


def _values(ctype):
    if integer_range(ctype):
        return boundaries(ctype)
    return {"float": FLOATS, "bool": (False, True)}.get(python_type(ctype), ())


def call(world, function, changed, field, value):
    parameters = parameters_of(function)
    arguments = {name: world.argument(function.name, name, it) for name, it in parameters.items()}
    value = world.binding.null if value == "null" else value
    if field:
        struct = arguments[changed][0] if target_of(parameters[changed]) else arguments[changed]
        setattr(struct, field, value)
    elif value == "short":
        arguments[changed] = world.array(target_of(parameters[changed]), 1)
    elif changed:
        arguments[changed] = value
    result = getattr(world.lib, function.name)(*arguments.values())
    if hasattr(result, "__plain__") and hasattr(result, "__len__"):
        list(result)
    made = struct_name(target_of(function.signature.result))
    if result and made:
        world.use(made, result)
    if result and function.name in ("llama_init_from_model", "llama_new_context_with_model"):
        world.lib.llama_free(result)
    if result and function.name == "mtmd_init_from_file":
        world.lib.mtmd_free(result)
    for kind in ("llama_batch_ext", "llama_context"):
        if kind in world.objects:
            world.use(kind, world.objects[kind])


def sweep(binding, headers, folder, function, report):
    """One child makes all calls of a function. After a failure, another goes on with the next."""
    world = World(binding, headers, folder)
    cases = list(variations(world, function))
    progress = memoryview(mmap.mmap(-1, 8)).cast("i")  # shared with the children

    def work(say):
        while progress[0] < len(cases):
            name, field, value = case = cases[progress[0]]
            progress[0] += 1
            say(f"{function.name}({name or ''}{f'.{field}' if field else ''}={value!r})")
            try:
                with contextlib.suppress(*REFUSALS):
                    call(world, function, *case)
            except NoValue:
                progress[1] = not name
                if not name:
                    return
            world.renew()

    while failure := in_child(work, seconds=20):
        report["failures"].setdefault(function.name, []).append(failure)
    if progress[1]:
        report["not_called"].append(function.name)
    else:
        report["calls"] += len(cases)
        report["functions"] += 1


def main(backend, folder, *patterns):
    binding, headers, functions = start(backend, folder)
    report = {"failures": {}, "not_called": [], "functions": 0, "calls": 0}
    wanted = [each for each in patterns if not each.startswith("!")] or ["*"]
    for function in functions:
        names = function.name, function.location.file
        if (
            any(fnmatch.filter(names, each) for each in wanted)
            and f"!{function.name}" not in patterns
        ):
            sweep(binding, headers, folder, function, report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
