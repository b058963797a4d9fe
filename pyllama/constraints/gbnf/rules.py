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
    """A rule, matched from `least` to `most` times. A `most` of None means no upper bound."""

    rule: "Rule"
    least: int = 1
    most: int | None = 1


Term = bytes | Characters | Tokens | Call


@dataclass(eq=False, slots=True, repr=False)
class Rule:
    offset: int  # where the text defines the rule or, until it does, where it first uses the rule
    name: str | None = None
    alternatives: list[list[Term]] = field(default_factory=list)


@dataclass(frozen=True)
class Grammar:
    text: str
    root: Rule
    rules: list[Rule]
    named_tokens: Ranges  # the ids that token references name, which are never read as text


def error_at(text: str, offset: int, problem: str) -> GrammarError:
    """An error that gives the line and column of this offset in the grammar's text."""
    lines = text[:offset].replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return GrammarError(f"line {len(lines)}, column {len(lines[-1]) + 1} of the grammar: {problem}")
