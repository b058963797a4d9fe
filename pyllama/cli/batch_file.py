"""Reading the requests of a batch, one at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from pyllama.cli.text import BOM, checked
from pyllama.server import json_api

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A prompt may start with a bracket too, as "[INST]" does.
_STARTS_JSON = re.compile(r"\s*(\{|\[\s*(\{|$))")
_SPANS_LINES = re.compile(r"\s*(\[|\{\s*$)")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_int=str)  # it only finds where a value ends


@dataclass
class Entry:
    label: dict[str, Any]
    """Where it is in the file, and its id, with which its result starts."""
    request: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def place(self) -> str:
        names = [name for name in ("line", "item") if name in self.label]
        return ", ".join(f"{name} {self.label[name]}" for name in names)


def count_entries(source: TextIO, file_format: str | None) -> int | None:
    """None for a pipe, which cannot be read twice."""
    if not source.seekable():
        return None
    start = source.tell()
    count = sum(1 for _ in read_entries(source, file_format))
    source.seek(start)
    return count


def read_entries(source: TextIO, file_format: str | None) -> Iterator[Entry]:
    numbered = enumerate((line.removeprefix(BOM) for line in source), 1)
    number, first = next(((n, line) for n, line in numbered if line.strip()), (0, ""))
    lines = itertools.chain([(number, first)], numbered)
    # Decided once, so that damaged JSON is an error and never a prompt.
    is_json = file_format == "jsonl" or (
        file_format is None
        and (source.name.lower().endswith(_JSON_SUFFIXES) or bool(_STARTS_JSON.match(first)))
    )
    if is_json and _SPANS_LINES.match(first):
        return _values("".join(line for _, line in lines), number)
    return _lines(lines, is_json)


def _lines(lines: Iterable[tuple[int, str]], is_json: bool) -> Iterator[Entry]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            text = checked(line.removesuffix("\n"), "the line")
            yield _entry({"line": number}, _object(text) if is_json else {"prompt": text})
        except ValueError as error:
            yield Entry({"line": number}, error=str(error))


def _object(line: str) -> dict[str, Any]:
    try:
        return json_api.parse(line)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{error}. Put one whole object on each line, or pass --format text for plain prompts"
        ) from None


def _values(text: str, first_line: int) -> Iterator[Entry]:
    """The items of arrays, and objects that are written over several lines."""
    line, counted = first_line, 0
    try:
        for item, (start, stop) in enumerate(_spans(text), 1):
            line, counted = line + text.count("\n", counted, start), start
            label = {"line": line, "item": item}
            try:
                value = checked(text[start:stop], "the item")
                is_prompt = value.startswith('"')
                request = {"prompt": json.loads(value)} if is_prompt else json_api.parse(value)
                yield _entry(label, request)
            except (ValueError, TypeError) as error:
                yield Entry(label, error=str(error))
    except json.JSONDecodeError as error:
        reason = f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.colno}"
        label = {"line": first_line + error.lineno - 1}
        yield Entry(label, error=f"{reason}, so the rest of the file was not read")


def _spans(text: str) -> Iterator[tuple[int, int]]:
    def skip_space(at: int) -> int:
        space = _SPACE.match(text, at)
        return space.end() if space else at

    def end_of_value(at: int) -> int:
        try:
            return _DECODER.raw_decode(text, at)[1]
        except RecursionError:
            raise json.JSONDecodeError("Nested too deeply", text, at) from None

    at = 0
    while (at := skip_space(at)) < len(text):
        if text[at] != "[":
            yield at, (at := end_of_value(at))
            continue
        at = skip_space(at + 1)
        while not text.startswith("]", at):
            yield at, (at := end_of_value(at))
            at = skip_space(at)
            if text.startswith(",", at):
                at = skip_space(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        at += 1


def _entry(label: dict[str, Any], request: dict[str, Any]) -> Entry:
    if "id" in request:
        label["id"] = request.pop("id")
    return Entry(label, request)
