"""A GGUF file on disk, held open so that what is loaded and what is hashed are the same file.

Someone may replace `model.gguf` while it loads. llama.cpp would then read one file, we would hash
another, and saved states would carry a wrong fingerprint. So we open the file once, and give
llama.cpp a path that names our descriptor (under `OPEN_FILES`), which no rename can redirect:

    with open_gguf("model.gguf") as file:
        ...  # llama.cpp loads file.names[0]
        fingerprint = file.fingerprint()
        file.check_unchanged()  # raises if the file was written to meanwhile
"""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias

from pyllama._support.failures import detached
from pyllama._support.system.machine import OPEN_FILES
from pyllama._support.threads import Workers
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.core.model.overrides import Overrides
from pyllama.errors import ModelLoadError
from pyllama.raw import ffi, lib

PathLike: TypeAlias = str | os.PathLike[str]

_WORTH_A_THREAD = 64 << 20
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)


class _Part(NamedTuple):
    path: Path
    descriptor: int
    opened: os.stat_result  # as it was when the file was opened


class GgufFile:
    """An open file, or all parts of a split one. `names` are the paths to give to llama.cpp."""

    def __init__(self, parts: list[_Part], names: list[Path]) -> None:
        self._parts = parts
        self.path = parts[0].path
        self.names = [os.fsencode(name) for name in names]
        self.sizes = [part.opened.st_size for part in parts]
        self.closed = False
        self._hashed: SimpleQueue[Fingerprint | BaseException] | None = None

    def start_fingerprint(self) -> None:
        """Hash a large file on another thread, while llama.cpp loads it on this one."""

        def job() -> None:
            try:
                hashed.put(self._hash())
            except Exception as error:
                hashed.put(detached(error))

        if sum(self.sizes) > _WORTH_A_THREAD:
            hashed = self._hashed = SimpleQueue()
            Workers("pyllama-fingerprint").start(job)

    def fingerprint(self) -> Fingerprint:
        """The file's hashes. Call this only once: `start_fingerprint` delivers a single result."""
        found = self._hash() if self._hashed is None else self._hashed.get()
        if isinstance(found, BaseException):
            raise found
        return found

    def _hash(self) -> Fingerprint:
        files = [(part.descriptor, part.opened.st_size) for part in self._parts]
        return Fingerprint.of_files(files, lambda: self.closed)

    def copy_into(self, folder: Path) -> Path:
        """Copy every part, and give the path of the first."""
        for part, name in zip(self._parts, self.names, strict=True):
            shutil.copyfile(name, folder / part.path.name)
        self.check_unchanged()
        return folder / self.path.name

    def has_tensor(self, tensor: str) -> bool:
        return any(lib.pyllama_file_has_tensor(name, tensor.encode()) for name in self.names)

    def header(self) -> Any:
        """A `gguf_context` with the first part's metadata, or None if that cannot be read."""
        settings: Any = ffi.new("struct gguf_init_params *", {"no_alloc": True})
        header = lib.gguf_init_from_file(self.names[0], settings[0])
        return ffi.gc(header, lib.gguf_free) if header else None

    def counts(self, keys: Iterable[str], overrides: Overrides) -> list[int]:
        """Counts that the metadata has under the architecture's name, before the model is loaded.

        For "block_count" that may be `llama.block_count`. One that cannot be read is 0.
        """
        if not (header := self.header()):
            return [0 for _ in keys]

        def value(key: str) -> object:
            if key in overrides or (index := lib.gguf_find_key(header, key.encode())) < 0:
                return overrides.get(key)
            if (kind := lib.gguf_get_kv_type(header, index)) == lib.GGUF_TYPE_STRING:
                return str(ffi.string(lib.gguf_get_val_str(header, index)), errors="replace")
            return lib.gguf_get_val_u32(header, index) if kind == lib.GGUF_TYPE_UINT32 else None

        architecture = value("general.architecture")
        found = [value(f"{architecture}.{key}") for key in keys]
        return [max(each, 0) if isinstance(each, int) else 0 for each in found]

    def check_unchanged(self) -> None:
        """Raise if a part has changed since it was opened. Call this after the last read."""
        for (path, _, opened), name in zip(self._parts, self.names, strict=True):
            now = os.stat(name)
            same = now.st_size == opened.st_size and now.st_mtime_ns == opened.st_mtime_ns
            if name == os.fsencode(path):
                # llama.cpp was given the real path. If the file was renamed away and back, it may
                # have read another file, and only the ctime shows that.
                same = same and now.st_ctime_ns == opened.st_ctime_ns
            if not (same and os.path.samestat(now, opened)):
                raise ModelLoadError(f"{path} changed while it was being read; try again")


@contextlib.contextmanager
def open_gguf(path: PathLike) -> Iterator[GgufFile]:
    paths = [first := Path(os.fsdecode(path))]
    if split := _FIRST_PART.fullmatch(first.name):
        stem, count = split.groups()
        later = range(2, int(count) + 1)
        paths += [first.with_name(f"{stem}-{index:05}-of-{count}.gguf") for index in later]
    with contextlib.ExitStack() as cleanup:
        parts = [_open(each, cleanup) for each in paths]
        try:
            names = _stable_names(parts, cleanup)
        except OSError:
            # This system has no paths for descriptors, or no temporary folder. A rename cannot be
            # made harmless then, but `check_unchanged` notices it.
            names = paths
        file = GgufFile(parts, names)
        try:
            yield file
        except ModelLoadError as error:
            # The message quotes llama.cpp's log, which knows the file only by our stand-in names.
            message = str(error)
            for name, each in zip(names, paths, strict=True):
                message = message.replace(str(name), str(each))
            error.args = (message,)
            raise
        finally:
            file.closed = True  # stops the hashing thread, if a failed load left it running


def _open(path: Path, cleanup: contextlib.ExitStack) -> _Part:
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    cleanup.callback(os.close, descriptor)
    opened = os.fstat(descriptor)
    if not stat.S_ISREG(opened.st_mode):
        raise ModelLoadError(f"cannot load {path}: it is not a file; name a .gguf file")
    start = os.pread(descriptor, 4, 0)
    if start != b"GGUF":
        cause = f"it is not a GGUF file (it starts with {start!r})" if start else "it is empty"
        raise ModelLoadError(f"cannot load {path}: {cause}; download or convert it again")
    return _Part(path, descriptor, opened)


def _stable_names(parts: list[_Part], cleanup: contextlib.ExitStack) -> list[Path]:
    """Paths that always lead to the open parts, however often llama.cpp opens them."""
    names = [OPEN_FILES / str(part.descriptor) for part in parts]
    names[0].stat()  # raises OSError on a system without such paths
    if len(parts) == 1:
        return names
    # llama.cpp derives the later parts' names from the first, so the parts need their real names.
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pyllama-"))
    links = [Path(folder, part.path.name) for part in parts]
    for link, name in zip(links, names, strict=True):
        link.symlink_to(name)
    return links
