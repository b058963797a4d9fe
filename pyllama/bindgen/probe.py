"""A script that loads llama.cpp's libraries and says what they hold, in JSON.

It has a process of its own because another llama.cpp may be loaded in the caller's, and because a
library for a better CPU crashes as it loads.
"""

import ctypes
import json
import os
import sys


def load_cpu_module(ggml: ctypes.CDLL, folder: str | None) -> ctypes.CDLL:
    """Have ggml load its back ends, and return the module that it chose for this CPU."""
    if folder is None:
        sys.exit("ggml loads its back ends at run time, and the prefix has no libggml-cpu*.so")
    ggml.ggml_backend_load_all_from_path(os.fsencode(folder))
    # `dladdr` names the file that an address lies in, as the first of four words in `info`.
    ggml.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    registration, info = ggml.ggml_backend_reg_by_name(b"CPU"), (ctypes.c_char_p * 4)()
    if not registration or not ctypes.CDLL(None).dladdr(ctypes.c_void_p(registration), info):
        sys.exit(f"no back end in {folder} loads on this CPU")
    return ctypes.CDLL(os.fsdecode(info[0] or b""))


def main() -> None:
    question = json.load(sys.stdin)
    # A back end may print as it loads. So the answer gets the real standard output to itself, and
    # all else goes to standard error.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        libraries = {name: ctypes.CDLL(path) for name, path in question["libraries"].items()}
    except OSError as error:
        sys.exit(str(error))
    ggml = libraries["ggml"]
    has_modules = hasattr(ggml, "ggml_backend_load") and not hasattr(ggml, "ggml_backend_cpu_reg")
    if has_modules:
        libraries["ggml-cpu"] = load_cpu_module(ggml, question["backend_folder"])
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
        found = {"exports": exports, "versions": versions, "flags": flags, "modules": has_modules}
        json.dump(found, answer)


if __name__ == "__main__":
    main()
