"""Lark rules for the members of an object, each at most once and in any order.

A grammar that fixes the order loses data: once a model has written the second argument, the first
is barred, though the model was about to write it. llguidance's parametric rules carry 64 bits,
and here each bit records that one member has been written. For a required "a" (bit 0) and an
optional "b" (bit 1), the rules are:

    members::_: a members_0::set_bit(0) %if bit_clear(0)
              | b members_0::set_bit(1) %if bit_clear(1)
    members_0::_: "," members::_ %if not(is_ones([0:2]))
                | "}" %if is_ones([0:1])

A member may come only while its bit is clear, a comma only while some bit is still clear, and the
closing brace only once the bits of the required members are all set.
"""

from collections.abc import Sequence
from typing import NamedTuple

_BITS = 64


class Spelling(NamedTuple):
    """Lark terms for one way to write a member."""

    key_and_value: str
    separator: str
    """What follows the member if another member comes after it."""
    closer: str
    """What follows the member if it is the last."""


class Member(NamedTuple):
    spellings: Sequence[Spelling]
    required: bool = False
    repeats: bool = False
    """Whether the member stands for any number of keys that the schema does not list."""


def any_order(
    name: str, members: Sequence[Member], *, required_in_order: bool = False
) -> tuple[str, list[str]]:
    """A term for one or more of the members, with all required ones, and the rules that it needs.

    The rules' names start with `name`. With `required_in_order`, no member comes before a required
    one that is listed before it.
    """
    required = [index for index, member in enumerate(members) if member.required]
    optional = [i for i, member in enumerate(members) if not (member.required or member.repeats)]
    # Required members get the lowest bits. If there are over 64 of them, the `leading` ones get no
    # bit, and must come first and in order. An optional member with no bit could be written twice.
    leading, required = required[:-_BITS], required[-_BITS:]
    bits = {index: bit for bit, index in enumerate([*required, *optional][:_BITS])}

    # The name of the rule for what follows a member, for each pair of a separator and a closer.
    endings: dict[tuple[str, str], str] = {}
    options, required_before = [], 0
    for index, member in enumerate(members):
        if member.required and index not in bits:
            continue
        conditions = [f"bit_clear({bits[index]})"] if index in bits else []
        if required_in_order and required_before:
            conditions.append(f"is_ones([0:{required_before}])")
        required_before += member.required
        written = f"set_bit({bits[index]})" if index in bits else "_"
        for term, separator, closer in member.spellings:
            ending = endings.setdefault((separator, closer), f"{name}_{len(endings)}")
            options.append(f"{term} {ending}::{written}{_if(conditions)}")

    always_more = len(leading) + len(bits) < len(members)  # a member with no bit can always come
    more_is_left = [] if always_more else [f"not(is_ones([0:{len(bits)}]))"]
    is_complete = [f"is_ones([0:{len(required)}])"] if required else []
    rules = [f"{name}::_: " + "\n | ".join(options)]
    rules += (
        f"{ending}::_: {separator} {name}::_{_if(more_is_left)}\n | {closer}{_if(is_complete)}"
        for (separator, closer), ending in endings.items()
    )
    first = (
        " | ".join(f"{each.key_and_value} {each.separator}" for each in members[index].spellings)
        for index in leading
    )
    return " ".join([*(f"({each})" for each in first), f"{name}::0x0"]), rules


def _if(conditions: list[str]) -> str:
    if len(conditions) > 1:
        return f" %if and({', '.join(conditions)})"
    return f" %if {conditions[0]}" if conditions else ""
