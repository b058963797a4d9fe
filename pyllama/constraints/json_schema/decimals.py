"""Pydantic's Decimal, which is a number or a string, and whose digits may be limited."""

import re

from pyllama.constraints.json_schema.parts import Schema

Limits = tuple[int | None, int | None]
"""The most digits in all, and after the point."""

_LARGEST = 10**15 - 1  # without a bound, 1e999 would be allowed, and read as infinity
_PLACES = 6  # llguidance misreads a much smaller multipleOf
_START = r"^(?!^[-+.]*$)[+-]?0*"
_COUNT = re.compile(r"\{[01],(\d{1,3})\}")


def limits_in(pattern: object) -> Limits | None:
    """None unless it is one of the patterns that Pydantic writes for a Decimal."""
    if not isinstance(pattern, str) or not pattern.startswith(_START):
        return None
    counts = [int(count) for count in _COUNT.findall(pattern)]
    shape = _COUNT.sub("#", pattern.removeprefix(_START)).replace("#$|", "#|")
    if shape == r"\d*\.?\d*$":
        return None, None
    if shape == r"\d*\.?\d#0*$":
        return None, counts[0]
    if shape == r"(?:\d#|(?=[\d.]#0*$)\d*\.\d*0*$)":
        return counts[0], None
    if shape == r"(?:\d#|(?=[\d.]#0*$)\d#\.\d#0*$)":
        return counts[1] - 1, counts[3]
    return None


def as_number(digits: int | None = None, places: int | None = None) -> Schema:
    """Rules that keep a number within the limits."""
    if digits is None:
        rules: Schema = {"minimum": -_LARGEST, "maximum": _LARGEST}
    else:
        places = digits // 2 if places is None else min(places, digits)
        limit = 10 ** (digits - places)
        rules = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
    return rules if places is None else rules | {"multipleOf": float(f"1e-{min(places, _PLACES)}")}


def as_pattern(digits: int | None = None, places: int | None = None) -> str:
    """The numbers with at most so many digits in all, and so many after the point."""

    def number(before: int | None, after: int | None) -> str:
        head = "0" if before == 0 else rf"(?:0|[1-9]\d{{0,{'' if before is None else before - 1}}})"
        return head if after == 0 else rf"{head}(?:\.\d{{1,{after or ''}}})?"

    if digits is None:
        return f"-?{number(None, places)}"
    if places == digits:  # Pydantic counts the 0 of "0" and "0.0" as a digit before the point
        return "-?0\\.(?:" + "|".join(rf"\d{{{n}}}[1-9]" for n in range(digits)) + ")"
    if places is not None:
        return f"-?{number(max(digits - places, 0), min(places, digits))}"
    return f"-?(?:{'|'.join(number(digits - after, after) for after in range(digits))})"
