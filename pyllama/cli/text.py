"""Text from arguments, files and standard input. All of it is UTF-8, whatever the locale.

Input is read with "surrogateescape", which keeps the bytes that are not UTF-8, and `checked` then
refuses them. That way an error can name the line that has them, and the other lines can still run.
"""

import io
import sys
from typing import TextIO

import click

BOM = "\ufeff"


def open_text(name: str) -> TextIO:
    """Open a file, or standard input for "-". Pass what is read from it through `checked`."""
    if name != "-":
        return open(name, encoding="utf-8-sig", errors="surrogateescape")
    if sys.stdin is None:
        raise ValueError("standard input is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin


def checked(text: str, source: str) -> str:
    """Return `text` without a byte-order mark, or raise if its bytes were not UTF-8.

    `source` names the text in the error. A mark can start any line of files that were joined.
    """
    try:
        # Going back to the bytes also mends an argument in an ASCII locale, where Python has
        # escaped every byte above 127.
        return text.encode(errors="surrogateescape").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(
            f"{source} is not UTF-8 text (it has the byte 0x{byte:02x}); save it as UTF-8"
        ) from None


class Text(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """An argument that must be UTF-8."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return checked(value, "it")
        except ValueError as error:
            self.fail(str(error), param, ctx)


class FileText(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """An argument that names a UTF-8 file. Its value is the file's content."""

    name = "file"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            with open(value, encoding="utf-8", errors="surrogateescape") as file:
                return checked(file.read(), value)
        except OSError as error:
            self.fail(f"cannot read the file {value!r:.80}: {error.strerror}", param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)
