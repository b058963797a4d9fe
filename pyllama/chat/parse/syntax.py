"""How one template writes a reply: the markers between its reasoning, content and calls."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pyllama.chat.parse.markup import ID, INDEX, KEY, NAME, Markup, tags

CDATA = "<![CDATA[", "]]>"


class Leads(NamedTuple):
    """What leads from some point of a reply to its content, and to its first call."""

    content: str
    call: str


class Reasoning(NamedTuple):
    opener: str
    """From the generation prompt; empty if that has opened the reasoning itself."""
    open_prompt: str
    """How a prompt ends that has opened it."""
    closer: str
    then: Leads
    again: str = ""
    """What opens a further block."""


class Ends(NamedTuple):
    """What follows a value: up to the next key, or to the end of its call."""

    next_key: str
    call: str


@dataclass(frozen=True)
class KeyValues:
    """Arguments that are written one by one, and not as a JSON object."""

    first_key: str
    """From the function's name."""
    no_arguments: str
    before_value: dict[str, str]
    """From the key, by the value's JSON type."""
    after_string: Ends
    after_other: Ends
    escapes: bool
    """Whether a string is written with backslash escapes, or just as it is."""
    cdata: bool
    """Whether a string may stand in a CDATA section."""
    quote: str
    """The family's own mark around strings, if any, which also stands inside lists and objects."""
    depth: int = 0
    """How many lists and objects are around."""

    @property
    def is_untyped(self) -> bool:
        """Nothing but the schema tells a string from another value."""
        return self.before_value["string"] == self.before_value["integer"]

    def inside(self, opener: str, colon: str, closer: str) -> "KeyValues":
        """How a family with a `quote` writes the members of a list or an object."""
        return replace(
            self,
            first_key=opener,
            no_arguments=opener + closer,
            before_value=dict.fromkeys(self.before_value, colon) | {"string": colon + self.quote},
            after_string=Ends(self.quote + ",", self.quote + closer),
            after_other=Ends(",", closer),
            depth=self.depth + 1,
        )


@dataclass(frozen=True)
class Calls:
    leads: tuple[str, ...]
    """Every way to the first slot of the first call."""
    after_content: str | None
    commit: str | None
    """The part of a lead that only a call has, if there is one."""
    from_commit: str
    """The rest of that lead."""
    heads: tuple[str, ...]
    """From the first slot to the JSON object, or to the end of the last name."""
    key_values: KeyValues | None
    closer: str
    """After the JSON object."""
    separator: str | None
    """Up to the next call's first slot, if there can be one."""
    end: str
    other_leads: tuple[str, ...] = ()
    """Those of `leads` that models write in place of `commit`, though their template does not."""

    @property
    def is_bare(self) -> bool:
        """A call is JSON with no marker, so only a tool's name tells it from other JSON."""
        return self.commit is not None and self.commit[0] in "{[" and not tags(self.commit)

    def example(self) -> str:
        """A call, to show a model how one is written."""
        arguments = '{"argument1": "value1"}' + self.closer
        if each := self.key_values:
            arguments = f"{each.first_key}{KEY}{each.before_value['string']}value1"
            arguments += each.after_string.call
        text = self.leads[0] + self.heads[0] + arguments
        slots = {NAME: "tool_name", KEY: "argument1", ID: "call00001", INDEX: "0"}
        return text.translate(str.maketrans(slots)).strip()


@dataclass(frozen=True)
class Syntax:
    markup: Markup
    first: Leads
    reasoning: Reasoning | None
    content_leads: tuple[str, ...]
    content_end: str
    calls: Calls | None
