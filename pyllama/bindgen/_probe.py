"""A script that loads llama.cpp's libraries and says what they hold, in JSON.

It has a process of its own because another llama.cpp may be loaded in the caller's, and because a
library for a better CPU crashes as it loads.
"""

import ctypes
import json
import os
import sys


def main() -> None:
    question = json.load(sys.stdin)
    # A back end may print as it loads.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        libraries = {name: ctypes.CDLL(path) for name, path in question["libraries"].items()}
    except OSError as error:
        sys.exit(str(error))
    exports = {}
    for function in question["functions"]:
        for name, library in libraries.items():
            if hasattr(library, function):
                exports[function] = name
                break

    def call(function: str, result: type) -> object:
        pointer = libraries[exports[function]][function]
        pointer.restype = result
        value = pointer()
        return value.decode() if isinstance(value, bytes) else value

    versions = {f: call(f, ctypes.c_char_p) for f in question["versions"] if f in exports}
    flags = [f for f in question["flags"] if f in exports and call(f, ctypes.c_int)]
    with answer:
        json.dump({"exports": exports, "versions": versions, "flags": flags}, answer)


if __name__ == "__main__":
    main()
