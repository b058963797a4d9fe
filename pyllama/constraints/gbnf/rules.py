"""A parsed grammar. It is flat: a group, or anything repeated, is a rule without a name."""

from dataclasses import dataclass, field

from pyllama.constraints.gbnf.ranges import Ranges
from pyllama.errors import GrammarError


@dataclass(frozen=True, slots=True)
class Characters:
    """Any one of these code points."""

    ranges: Ranges


@dataclass(frozen=True, slots=True)
class Tokens:
    """Any one of these token ids."""

    ranges: Ranges


@dataclass(frozen=True, slots=True)
class Call:
    """A rule, so many times over. A `most` of None is no bound."""

    rule: "Rule"
    least: int = 1
    most: int | None = 1


Term = bytes | Characters | Tokens | Call


@dataclass(eq=False, slots=True, repr=False)
class Rule:
    offset: int  # in the text: of its definition or, until there is one, of its first use
    name: str | None = None
    alternatives: list[list[Term]] = field(default_factory=list)


@dataclass(frozen=True)
class Grammar:
    text: str
    root: Rule
    rules: list[Rule]
    named_tokens: Ranges


def error_at(text: str, offset: int, problem: str) -> GrammarError:
    lines = text[:offset].replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return GrammarError(f"line {len(lines)}, column {len(lines[-1]) + 1} of the grammar: {problem}")
