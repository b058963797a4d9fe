"""A cache of compiled C++, so that a second install compiles only the files that changed.

An object file is stored under a hash of all that decides its content: the compiler and its version,
the flags, Python's ABI, and the preprocessed source. The preprocessed source has the text of every
header that it includes, whether ours, llama.cpp's, Python's or a generated one. The paths of those
files are left out, because pip builds in new temporary folders each time.

So after an edit to `context/cache.h`, the files that include it are compiled again, and the others
come from the cache. After an edit to a comment alone, nothing is compiled, unless the objects have
debug information and their line numbers have moved.

Builds share the cache without a lock. Entries are compressed with zlib, whose checksum exposes one
that is half written or damaged. Such an entry counts as missing, and is written again.
"""

import hashlib
import os
import re
import shlex
import subprocess
import sysconfig
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from pyllama.bindgen.errors import BindgenError

MAX_ENTRIES = 400
"""Enough for about ten builds that have no file in common."""


def compile_cached(command: Sequence[str], includes: Sequence[Path], source: Path) -> bytes:
    """The object file for `source`. `command` is the compiler, followed by its flags."""
    key = _key(command, includes, source)
    entry = _folder() / key
    with suppress(OSError, zlib.error):
        os.utime(entry)  # marks it as recently used
        return zlib.decompress(entry.read_bytes())

    with TemporaryDirectory() as scratch:
        output = Path(scratch, "output.o")
        _run(*command, *(f"-I{folder}" for folder in includes), "-c", source, "-o", output)
        compiled = output.read_bytes()
    # If a file was edited while the compiler ran, the object may not be the one that `key` names.
    if _key(command, includes, source) == key:
        with suppress(OSError):  # a build must also work where the home folder is read-only
            _store(entry, compiled)
    return compiled


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "pyllama", "objects")


def _key(command: Sequence[str], includes: Sequence[Path], source: Path) -> str:
    version = _run(*command, "--version")
    # Apple's compiler builds for several architectures at once, but preprocesses for only one.
    one_arch = [word for before, word in pairwise(["", *command]) if "-arch" not in (before, word)]
    # -P leaves the line markers out. -dD keeps the macros, which show what `-march=native` means.
    how = ["-E", "-dD"] if _records_lines(command) else ["-E", "-dD", "-P"]
    text = _run(*one_arch, *(f"-I{folder}" for folder in includes), *how, source)
    text = re.sub(rb'(?m)^(# \d+) ".*', rb"\1", text)  # a marker without its path
    settings = repr((list(command), version, sysconfig.get_config_var("SOABI")))
    return hashlib.sha256(settings.encode() + text).hexdigest()


def _records_lines(command: Sequence[str]) -> bool:
    """Whether the object has debug information. The last -g flag decides."""
    levels = [word for word in command if re.fullmatch(r"-g\d?", word)]
    return levels[-1:] not in ([], ["-g0"])


def _store(entry: Path, compiled: bytes) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.write_bytes(zlib.compress(compiled))
    for least_used in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-MAX_ENTRIES]:
        least_used.unlink()


def _run(*command: str | Path) -> bytes:
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode != 0:
        raise BindgenError(f"The compiler failed: {shlex.join(map(str, command))}")
    return done.stdout
