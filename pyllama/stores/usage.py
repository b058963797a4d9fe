"""The count of a folder's bytes, kept in its lock file, that spares a writer from scanning it."""

import os

_DIGITS = 20


class UsageFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self) -> int | None:
        """The bytes in use, or None if they have to be counted."""
        text = os.pread(self._descriptor, _DIGITS, 0)
        return int(text) if len(text) == _DIGITS and text.isdigit() else None

    def write(self, used: int | None) -> None:
        text = b"?" * _DIGITS if used is None else b"%0*d" % (_DIGITS, used)
        os.pwrite(self._descriptor, text, 0)
