"""Reading the lines of a batch, one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from pyllama import _json_api
from pyllama.cli.text import BOM, checked

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass
class Entry:
    label: dict[str, Any]
    """Its line's number and its id, with which its result starts."""
    request: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def count_entries(source: TextIO) -> int | None:
    """None for a pipe, which cannot be read twice."""
    if not source.seekable():
        return None
    start = source.tell()
    count = sum(1 for _ in _lines(source))
    source.seek(start)
    return count


def read_entries(source: TextIO, file_format: str | None) -> Iterator[Entry]:
    if file_format is None and source.name.lower().endswith(_JSON_SUFFIXES):
        file_format = "jsonl"
    for number, line in _lines(source):
        # Decided once, so that a damaged JSON line is an error and never a prompt.
        file_format = file_format or ("jsonl" if line.lstrip().startswith("{") else "text")
        entry = Entry({"line": number})
        try:
            text = checked(line, "the line")
            entry.request = _object(text) if file_format == "jsonl" else {"prompt": text}
        except ValueError as error:
            entry.error = str(error)
        if "id" in entry.request:
            entry.label["id"] = entry.request.pop("id")
        yield entry


def _lines(source: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(source, 1):
        line = line.removeprefix(BOM).removesuffix("\n")
        if line.strip():
            yield number, line


def _object(line: str) -> dict[str, Any]:
    try:
        return _json_api.parse(line)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{error}. Put one whole object on each line, or pass --format text for plain prompts"
        ) from None
