"""Reading a client's JSON at a bounded cost.

A limit on bytes is not enough. 32 MiB of `[],` become eleven million lists and 700 MB, and
`json.loads` holds the GIL while it makes them, which stalls the event loop from any thread.
"""

import json
from typing import Any

MAX_VALUES = 2**21


def read_json(source: str | bytes, **hooks: Any) -> Any:
    """`json.loads` with these hooks. Whatever is wrong with the source is a `ValueError`."""
    text = source if isinstance(source, str) else _decoded(source)
    if len(text) > MAX_VALUES and _count_values(text) > MAX_VALUES:
        raise ValueError(f"the JSON is past the limit of {MAX_VALUES} values; send less at once")
    try:
        return json.loads(text, parse_int=_integer, **hooks)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {reason} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"not valid JSON: byte {error.start + 1} is not UTF-8") from None


def _count_values(text: str) -> int:
    """Every key, and every value but the outermost, follows one of four marks."""
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    outside_strings = "".join(without_escapes.split('"', 2 * MAX_VALUES)[::2])
    return sum(map(outside_strings.count, "[{,:"))


def _integer(digits: str) -> int:
    """Other threads can run at each call of this, which they could not if `int` were the hook."""
    return int(digits)
