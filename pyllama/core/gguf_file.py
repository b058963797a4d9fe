"""A GGUF file on disk: a first look at it, and its fingerprint."""

import os
import re
import stat
import weakref
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import xxhash

from pyllama.errors import ModelLoadError

PathLike: TypeAlias = str | os.PathLike[str]

# Saved states carry the fingerprint, so these three numbers are part of their format.
_HASHED_WHOLE = 512 << 20
_HEAD = 32 << 20
_SAMPLES = 8192

_SAMPLE_SIZE = 4096
_READ_SIZE = 1 << 20
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)


class GgufFile:
    """Keeps the file open, so that a fingerprint taken later is still of what was loaded."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.fsdecode(path))
        self._parts = [self._open(self.path)]
        if split := _FIRST_PART.fullmatch(self.path.name):
            stem, count = split.groups()
            for index in range(2, int(count) + 1):
                part = self.path.with_name(f"{stem}-{index:05}-of-{count}.gguf")
                self._parts.append(self._open(part))

    def _open(self, path: Path) -> tuple[int, os.stat_result]:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for a writer
            raise ModelLoadError(f"cannot load {path}: it is not a file; name a .gguf file")
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        start = os.pread(descriptor, 4, 0)
        if start != b"GGUF":
            cause = f"it is not a GGUF file (it starts with {start!r})" if start else "it is empty"
            raise ModelLoadError(f"cannot load {path}: {cause}; download or convert it again")
        return descriptor, os.fstat(descriptor)

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of all of a small file, or of the head and even samples of a large one."""
        digest = xxhash.xxh3_128()
        for descriptor, opened in self._parts:
            size = opened.st_size
            head = size if size <= _HASHED_WHOLE else _HEAD
            for offset in range(0, head, _READ_SIZE):
                digest.update(os.pread(descriptor, _READ_SIZE, offset))
            for index in range(1, _SAMPLES + 1) if head < size else ():
                offset = head + (size - head - _SAMPLE_SIZE) * index // _SAMPLES
                digest.update(os.pread(descriptor, _SAMPLE_SIZE, offset))
            digest.update(size.to_bytes(8, "little"))
            if os.fstat(descriptor).st_mtime_ns != opened.st_mtime_ns:
                raise ModelLoadError(f"{self.path} was written to after loading; load it again")
        return digest.digest()
