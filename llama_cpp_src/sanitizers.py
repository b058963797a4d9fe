"""The flags that `PYLLAMA_SANITIZE` adds to the binding's build. llama.cpp stays as it is."""

import os

from pyllama.bindgen.errors import BindgenError

# These come last, so that they override the usual flags. -g1 gives reports their line numbers.
_FOR_REPORTS = ["-g1", "-fno-omit-frame-pointer"]
_FLAGS = {
    "address": [
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
        "-fno-wrapv",  # Python's own flags have -fwrapv, which hides signed overflow from UBSan
        "-D_GLIBCXX_ASSERTIONS",  # an index past a vector's size may still be inside its memory
        # GCC's shared UBSan ignores `log_path` beside AddressSanitizer. A private copy obeys it.
        "-static-libubsan",
        "-Wl,--exclude-libs,libubsan.a",
    ],
    "thread": ["-fsanitize=thread"],
}


def sanitizer_flags() -> list[str]:
    """The flags for both the compiler and the linker. There are none in an ordinary build."""
    if not (name := os.environ.get("PYLLAMA_SANITIZE")):
        return []
    if name not in _FLAGS:
        raise BindgenError(f"PYLLAMA_SANITIZE must be {' or '.join(_FLAGS)}, not {name!r}.")
    return [*_FOR_REPORTS, *_FLAGS[name]]
