"""Text from arguments, files and standard input. All of it is UTF-8, whatever the locale."""

import sys
from typing import TextIO

import click

BOM = "\ufeff"


def open_text(name: str) -> TextIO:
    """A file, or standard input for "-". Pass what is read from it through `checked`."""
    if name != "-":
        return open(name, encoding="utf-8", errors="surrogateescape")
    if sys.stdin is None:
        raise ValueError("standard input is closed")
    return sys.stdin


def checked(text: str, source: str) -> str:
    """The text less a byte-order mark, which files that were joined have on later lines too."""
    try:
        # In an ASCII locale, Python leaves an argument's other bytes escaped.
        text = text.encode(errors="surrogateescape").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
    else:
        if "\0" not in text:  # UTF-16 is full of them, and can pass for UTF-8
            return text
        byte = 0
    raise ValueError(f"{source} is not UTF-8 text (it has the byte 0x{byte:02x}); save it as UTF-8")


class Text(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return checked(value, "it")
        except ValueError as error:
            self.fail(str(error), param, ctx)


class FileText(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """The content of the named file."""

    name = "file"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            with open(value, encoding="utf-8", errors="surrogateescape") as file:
                return checked(file.read(), value)
        except OSError as error:
            self.fail(f"cannot read the file {value!r:.80}: {error.strerror}", param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)
