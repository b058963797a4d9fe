"""Turns rules into the automaton that native/recognizer.cpp runs.

A program is a list of states, each four integers: an `Op`, `first`, `last` and `next`. State 0 is
the only RETURN, the rules' first states follow it, callers first, and matching starts at the last
state. From every state that can be reached, the text can be finished.
"""

import array
import enum
import itertools
from collections.abc import Iterable

from pyllama.constraints.gbnf.analysis import Analysis
from pyllama.constraints.gbnf.ranges import Ranges, utf8_sequences
from pyllama.constraints.gbnf.rules import Call, Characters, Grammar, Rule, Term, Tokens
from pyllama.errors import GrammarError

MAX_STATES = 1_000_000

_RETURN = 0
_TRIE_DEPTH = 32


class Op(enum.IntEnum):
    RETURN = 0  # go back to those who called the rule
    FORK = 1  # go on at both `first` and `next`
    CALL = 2  # match the rule that begins at `first`, then go on at `next`
    BYTE = 3  # read a byte from `first` to `last`, and go on at `next`
    TOKEN = 4  # likewise a whole token
    NAMED = 5  # never reached: says that references name the tokens `first` to `last`


def assemble(grammar: Grammar, analysis: Analysis) -> "array.array[int]":
    assembler = _Assembler(analysis)
    for rule in assembler.entries:
        assembler.define(rule)
    for first, last in grammar.named_tokens:
        assembler.state(Op.NAMED, first, last, _RETURN)
    assembler.state(Op.CALL, assembler.entries[grammar.root], 0, _RETURN)
    return assembler.words


class _Assembler:
    """Builds backwards: a method takes the state that comes after, and returns its own first."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.words = array.array("i", (Op.RETURN, 0, 0, 0))
        self.entries = {
            rule: self.fork(_RETURN, _RETURN)
            for rule in analysis.callers_first
            if rule in analysis.finishing
        }

    def define(self, rule: Rule) -> None:
        options = []
        for terms in rule.alternatives:
            if all(map(self.analysis.can_finish, terms)):
                if terms and isinstance(terms[0], bytes):
                    options.append((terms[0], self.sequence(terms[1:], _RETURN)))
                else:
                    options.append((b"", self.sequence(terms, _RETURN)))
        body = self.trie(options, _TRIE_DEPTH)
        self.redirect(self.entries[rule], body, body)

    def trie(self, options: list[tuple[bytes, int]], depth: int) -> int:
        """Any of the texts, each with its own next state. Shared prefixes keep long lists cheap."""
        starts = []
        for head, members in itertools.groupby(sorted(options), lambda option: option[0][:1]):
            group = list(members)
            if head and depth and len(group) > 1:
                rest = self.trie([(text[1:], then) for text, then in group], depth - 1)
                starts.append(self.literal(head, rest))
            else:
                starts += (self.literal(text, then) for text, then in group)
        return self.any_of(starts)

    def sequence(self, terms: list[Term], then: int) -> int:
        for term in reversed(terms):
            match term:
                case bytes():
                    then = self.literal(term, then)
                case Characters(ranges):
                    runs = (run for span in ranges for run in utf8_sequences(*span))
                    then = self.any_of([self.byte_ranges(run, then) for run in runs])
                case Tokens(ranges):
                    then = self.any_of([self.state(Op.TOKEN, *span, then) for span in ranges])
                case Call() if term.rule in self.entries:
                    then = self.repetition(term, then)
        return then

    def repetition(self, term: Call, then: int) -> int:
        start = then
        if term.most is None:
            start = self.fork(then, then)
            self.redirect(start, self.call(term.rule, start), then)
        else:
            for _ in range(term.most - term.least):
                start = self.fork(self.call(term.rule, start), then)
        for _ in range(term.least):
            start = self.call(term.rule, start)
        return start

    def call(self, rule: Rule, then: int) -> int:
        if then == _RETURN:
            return self.entries[rule]  # a tail call is a jump, so right recursion piles up nothing
        call = self.state(Op.CALL, self.entries[rule], 0, then)
        # With a way round an empty match, the matcher knows all of a rule's callers on entering it.
        return self.fork(call, then) if rule in self.analysis.nullable else call

    def literal(self, text: bytes, then: int) -> int:
        for byte in reversed(text):
            then = self.state(Op.BYTE, byte, byte, then)
        return then

    def byte_ranges(self, ranges: Ranges, then: int) -> int:
        for first, last in reversed(ranges):
            then = self.state(Op.BYTE, first, last, then)
        return then

    def any_of(self, starts: Iterable[int]) -> int:
        start, *others = starts
        for other in others:
            start = self.fork(other, start)
        return start

    def fork(self, one: int, other: int) -> int:
        return self.state(Op.FORK, one, 0, other)

    def redirect(self, fork: int, one: int, other: int) -> None:
        self.words[4 * fork + 1], self.words[4 * fork + 3] = one, other

    def state(self, op: Op, first: int, last: int, then: int) -> int:
        number = len(self.words) // 4
        if number == MAX_STATES:
            raise GrammarError(
                f"the grammar expands past the limit of {MAX_STATES:,} states; use * or + in place "
                "of large bounds, and give the parts that recur a rule of their own"
            )
        self.words.extend((op, first, last, then))
        return number
