"""Reading a client's JSON at a bounded cost.

A limit on bytes is not enough. 32 MiB of `[],` become eleven million lists and 700 MB, and
`json.loads` holds the GIL while it makes them, which stalls the event loop from any thread.
"""

import json
from typing import Any

MAX_VALUES = 2**21
MAX_STRUCTURES = 2**18
"""Of lists, objects and keys together, which cost several times as much as a number."""

# Other threads can run at each call of a Python function, and not while C reads a number.
_NUMBER_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}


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
