r"""How one template writes a reply: the markers around its reasoning, content and calls.

A marker is any fixed text that the template writes between the parts of a message. Here is a reply
of Qwen3 with reasoning and two calls, cut up into the fields of its `Syntax`:

    <think>\n                       reasoning.opener
    Hm.\n                               (the reasoning)
    </think>                        reasoning.closer
    \n\n<tool_call>\n{"name": "     reasoning.after.call; its <tool_call> is calls.trigger
    go", "arguments":               calls.headers[0], in which NAME stands for "go"
    {"to": "Rome"}                      (the arguments)
    }\n</tool_call>                 calls.closer
    \n<tool_call>\n{"name": "       calls.separator
    go", "arguments":               calls.headers[0]
    {"to": "Oslo"}                      (the arguments)
    }\n</tool_call>                 calls.closer
    <|im_end|>\n                    calls.end

`derive.py` finds these strings. The parser reads a reply by them and the grammar is built from
them, so the two always agree.

Every marker is one string, in which two kinds of special character may stand. Both kinds are lone
surrogates, which no decoded text can hold:

- A control token, such as <|im_end|> above, is one character. See `ControlTokens`.
- A placeholder (NAME, ID, INDEX or KEY) stands for something that differs from call to call.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from pyllama.core.model.vocabulary import Vocabulary

CONTROL = re.compile("[\ud800-\udfef]")
"""Matches the character of any control token."""

# The placeholders for a function's name, a call's id, a call's number and an argument's key.
NAME, ID, INDEX, KEY = "\udffc", "\udffd", "\udffe", "\udfff"
PLACEHOLDER = re.compile(f"[{NAME}-{KEY}]")

MAX_SPACE = 16
"""The most white space that a model may put in one place inside a marker."""

CDATA_OPENER, CDATA_CLOSER = "<![CDATA[", "]]>"

# A control token, or text such as <|end|>, </think> or [TOOL_CALLS].
_TAG = re.compile(
    CONTROL.pattern
    + r"|<\|[^<>\s\ud800-\udfff]+\|>"
    + r'|<[^<>\s"=\ud800-\udfff]+>'
    + r"|\[[A-Z_/ ]{3,}\]"
)
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|\s+|.")


class ControlTokens:
    r"""Gives each control token that one template writes a character of its own.

    The parser gets a reply as a mix of text and control tokens, and needs it as one string, to
    match with regexes. If <|im_end|> is the first control token that the template wrote, then
    "Yes." followed by that token is "Yes.\ud800". A model that spells the ten characters
    "<|im_end|>" gives a different string, so what it merely spelled is never taken for a marker.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.characters: dict[int, str] = {}
        self.tokens: dict[str, int] = {}

    def join(self, parts: Iterable[str | int]) -> str:
        """Texts and tokens as one string.

        A user-defined tag becomes its text. A control token that has no character is left out.
        """
        texts = self._vocabulary.texts
        return "".join(
            part if isinstance(part, str) else self.characters.get(part) or texts[part].decode()
            for part in parts
        )

    def add_and_join(self, parts: Iterable[str | int]) -> str:
        """Like `join`, but a new control token gets a character. Only `derive` may call this."""
        parts = list(parts)
        for token in (part for part in parts if isinstance(part, int)):
            if not self._vocabulary.texts[token] and token not in self.characters:
                self.characters[token] = character = chr(0xD800 + len(self.characters))
                self.tokens[character] = token
        return self.join(parts)

    def from_spelling(self, text: str) -> str:
        """`add_and_join` for a text that spells its control tokens out."""
        parts = self._vocabulary.control_pattern.split(text)
        ids = self._vocabulary.control_by_spelling
        return self.add_and_join(ids[part] if at % 2 else part for at, part in enumerate(parts))

    def spell(self, text: str) -> str:
        """The text with its control tokens spelled out, which undoes `from_spelling`."""
        spelling = self._vocabulary.spelling
        return CONTROL.sub(lambda at: spelling(self.tokens[at[0]]).decode(errors="replace"), text)

    def before_ending(self, text: str) -> str:
        """The text up to its first end-of-generation token, past which no model can write."""
        endings = self._vocabulary.special.endings
        ends = (at.start() for at in CONTROL.finditer(text) if self.tokens[at[0]] in endings)
        return text[: next(ends, None)]


class Prefixes(NamedTuple):
    """What the template writes from some point of a reply, up to whichever part comes next."""

    content: str
    """Up to the content: "<|channel|>final<|message|>" for gpt-oss, and often nothing."""
    call: str
    """Up to the first placeholder of the first call: "[TOOL_CALLS]" for Mistral."""


class ReasoningSyntax(NamedTuple):
    opener: str
    """What the model writes after the prompt to begin reasoning.

    It is empty if the prompt has opened the reasoning already, or has switched it off.
    """
    opener_in_prompt: str
    """A prompt that ends with this has opened the reasoning, as Qwen3.5's does with "<think>"."""
    closer: str
    after: Prefixes
    """What follows `closer`."""
    reopener: str = ""
    """What begins a second block of reasoning, where that differs from `opener`."""


class ValueSuffixes(NamedTuple):
    """What follows an argument's value, which depends on whether another argument follows."""

    to_next_key: str
    to_call_end: str


@dataclass(frozen=True)
class KeyValueSyntax:
    """The markers of a template that writes arguments one by one, and not as a JSON object.

    Gemma 4 writes `<|tool_call>call:go{n:2,to:<|"|>Rome<|"|>}<tool_call|>`. After the name, that is

        {                       before_first_key
        n
        :                       before_value["integer"]
        2
        ,                       after_other.to_next_key
        to
        :<|"|>                  before_value["string"]
        Rome
        <|"|>}<tool_call|>      after_string.to_call_end
    """

    before_first_key: str
    no_arguments: str
    """All that follows the function's name in a call without arguments."""
    before_value: dict[str, str]
    """What stands between a key and its value, for each JSON type of value."""
    after_string: ValueSuffixes
    after_other: ValueSuffixes
    escapes: bool
    """Whether strings are written with backslash escapes. Otherwise they stand just as they are."""
    cdata: bool
    """Whether a string may be wrapped in a CDATA section, as MiniCPM5 does for one with "&"."""
    quote: str
    """A tag that takes the place of quotation marks, in lists and objects too: Gemma 4's <|"|>."""
    depth: int = 0
    """How many lists and objects lie around these values. See `inside`."""

    @property
    def is_untyped(self) -> bool:
        """Whether "7" and 7 are written alike, so that only the schema can tell them apart."""
        return self.before_value["string"] == self.before_value["integer"]

    def opens_string(self, before_value: str) -> bool:
        """Whether a value after this marker is written as a string is."""
        return without_space(before_value) == without_space(self.before_value["string"])

    def inside(self, opener: str, colon: str, closer: str) -> "KeyValueSyntax":
        """The syntax of the members of a list or an object, for a template that has a `quote`."""
        return replace(
            self,
            before_first_key=opener,
            no_arguments=opener + closer,
            before_value=dict.fromkeys(self.before_value, colon) | {"string": colon + self.quote},
            after_string=ValueSuffixes(self.quote + ",", self.quote + closer),
            after_other=ValueSuffixes(",", closer),
            depth=self.depth + 1,
        )


@dataclass(frozen=True)
class CallSyntax:
    """A reply's calls are: prefix, header, arguments, (separator, header, arguments)..., end."""

    prefixes: tuple[str, ...]
    """Every text that may come before the first call's header. The template's own is first."""
    prefix_after_content: str | None
    """The prefix where content comes before the call. None if the template never writes both."""
    trigger: str | None
    """The piece of the prefix that tells a call from content, such as "<tool_call>".

    It is None if there is no such piece. Functionary 3.2 begins a call with just the tool's name.
    """
    after_trigger: str
    """The rest of the prefix."""
    headers: tuple[str, ...]
    """The ways to write a call from its first placeholder up to its arguments.

    Mistral Small's is NAME[CALL_ID]ID[ARGS], and models also write NAME[ARGS]. With `key_values`,
    a header ends at the function's name.
    """
    key_values: KeyValueSyntax | None
    """None if the arguments are one JSON object."""
    closer: str
    """What follows that JSON object. With `key_values`, the last value's suffix closes the call."""
    separator: str | None
    """What leads from one call to the next one's header. None if a reply has only one call."""
    end: str
    """What follows the last call, with the end of the turn."""
    variant_prefixes: tuple[str, ...] = ()
    """Those of `prefixes` that lack the trigger, and that models write though templates do not."""

    @property
    def is_bare_json(self) -> bool:
        """Whether a call is JSON with no tag, as in Llama 3: only a tool's name makes it a call."""
        return self.trigger is not None and self.trigger[0] in "{[" and not tags(self.trigger)

    def example(self) -> str:
        """A call with made-up names, to show a model how calls are written."""
        arguments = '{"argument1": "value1"}' + self.closer
        if syntax := self.key_values:
            arguments = f"{syntax.before_first_key}{KEY}{syntax.before_value['string']}value1"
            arguments += syntax.after_string.to_call_end
        text = self.prefixes[0] + self.headers[0] + arguments
        names = {NAME: "tool_name", KEY: "argument1", ID: "call00001", INDEX: "0"}
        return text.translate(str.maketrans(names)).strip()


@dataclass(frozen=True)
class Syntax:
    controls: ControlTokens
    at_start: Prefixes
    """What follows the prompt in a reply that has no reasoning."""
    reasoning: ReasoningSyntax | None
    content_prefixes: tuple[str, ...]
    """Every text that may come before content: at the start, after reasoning, or beside a call."""
    content_end: str
    """What follows the content, with the end of the turn."""
    calls: CallSyntax | None

    def end_of_reasoning(self, may_call: bool) -> str:
        """What to write for the model, to close its reasoning and lead up to its answer."""
        assert self.reasoning
        content, call = self.reasoning.after
        lead = common_start(content, call) if may_call else content
        # Models end their reasoning with a line break before a tag such as </think>.
        space = "" if CONTROL.match(self.reasoning.closer) else "\n"
        return self.controls.spell(space + self.reasoning.closer + lead)


def tags(text: str) -> list[re.Match[str]]:
    """The control tokens in the text, and whatever looks like a tag."""
    return list(_TAG.finditer(text))


def atoms(text: str) -> list[str]:
    """The text split into tags, words, runs of white space and other single characters."""
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    """What all the texts start with, in whole atoms, so that it never ends inside a tag."""
    columns = zip(*map(atoms, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda each: len(set(each)) == 1, columns))


def without_space(text: str) -> str:
    return "".join(text.split())
