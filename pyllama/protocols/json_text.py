"""Reading a client's JSON at a bounded cost, and writing JSON that any client can read.

A limit on a body's bytes is not enough. 32 MiB of `[],` become eleven million lists and 700 MB, and
`json.loads` holds the GIL while it makes them, which stalls the event loop from any thread.
"""

import json
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
"""A JSON object."""

MAX_VALUES = 2**21
MAX_STRUCTURES = 2**18
"""Of lists, objects and keys together, which cost several times as much as a number."""

# Python can switch threads whenever it calls a Python function, but not while `json.loads` stays in
# C. These hooks do what it would do anyway, and so let the event loop run during a long parse.
_NUMBER_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}
# JSON allows these characters in a string, but many programs split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def read_json(source: str | bytes, **hooks: Any) -> Any:
    """`json.loads` with these hooks. Whatever is wrong with the source is a `ValueError`."""
    text = source if isinstance(source, str) else _decoded(source)
    _check_size(text)
    try:
        return json.loads(text, **_NUMBER_HOOKS | hooks)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {reason} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def integer_if_whole(value: Any) -> Any:
    """JSON has one kind of number, and a table with empty cells exports its integers as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def json_text(value: object) -> str:
    """For HTTP. It is ASCII, so that no client splits a line at U+2028."""
    return json.dumps(value, separators=(",", ":"))


def json_line(value: object) -> bytes:
    """For a JSON Lines file, which people read too, so other alphabets are not escaped."""
    text = json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS)
    # UTF-8 cannot hold half a surrogate pair, and Python's escape for one is also JSON's.
    return text.encode(errors="backslashreplace") + b"\n"


def _decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"not valid JSON: byte {error.start + 1} is not UTF-8") from None


def _check_size(text: str) -> None:
    """Count the punctuation outside strings, which is much cheaper than parsing."""
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    outside_strings = "".join(without_escapes.split('"', 2 * MAX_VALUES)[::2])
    structures = sum(map(outside_strings.count, "[{:"))
    if structures > MAX_STRUCTURES:
        limit = f"{MAX_STRUCTURES} lists, objects and keys"
    elif structures + outside_strings.count(",") > MAX_VALUES:
        limit = f"{MAX_VALUES} values"
    else:
        return
    raise ValueError(f"the JSON is past the limit of {limit}; send less at once")
