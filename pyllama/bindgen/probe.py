"""A script that loads libraries and says what they hold, in JSON. `exports.py` runs it.

It has a process of its own because another version of a library may be loaded in the caller's, and
because a library for a better CPU crashes as it loads.
"""

import ctypes
import json
import os
import sys
from typing import Any


def load_all(paths: dict[str, str]) -> dict[str, ctypes.CDLL]:
    """Load the libraries in an order that works: one may need another to be loaded first."""
    loaded: dict[str, ctypes.CDLL] = {}
    while waiting := [name for name in paths if name not in loaded]:
        errors = []
        for name in waiting:
            try:
                loaded[name] = ctypes.CDLL(paths[name])
            except OSError as error:
                errors.append(str(error))
        if len(errors) == len(waiting):
            sys.exit(errors[0])
    return loaded


def file_of(function: Any) -> str:
    # `dladdr` names the file that an address lies in, as the first of four words in `info`.
    info = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(function, info)
    return os.fsdecode(info[0] or b"")


def main() -> None:
    question = json.load(sys.stdin)
    # A library may print as it loads. So the answer gets the real standard output to itself, and
    # all else goes to standard error.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    libraries = load_all(question["libraries"])
    if plugin := question["plugin"]:
        scope = {"_ctypes": ctypes, "_os": os, "_ADVICE": ""}
        exec(plugin["code"], scope)
        load: Any = scope["_load_plugin"]
        try:
            libraries[plugin["name"]] = load(libraries[plugin["host"]], plugin["subfolder"])
        except ImportError as error:
            sys.exit(str(error))
    files = {
        name: {f: file_of(library[f]) for f in question["functions"] if hasattr(library, f)}
        for name, library in libraries.items()
    }
    results = {}
    for function, result_type in question["calls"].items():
        if home := next((each for each in libraries.values() if hasattr(each, function)), None):
            value = ctypes.CFUNCTYPE(getattr(ctypes, result_type))((function, home))()
            results[function] = value.decode() if isinstance(value, bytes) else value
    with answer:
        json.dump({"files": files, "results": results}, answer)


if __name__ == "__main__":
    main()
