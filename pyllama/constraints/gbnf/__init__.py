"""GBNF, llama.cpp's grammar notation, compiled for pyllama's own matcher in C++.

`parser` reads the text into `rules`, `analysis` finds out what each rule can match, and `program`
turns the rules into the automaton that the matcher runs.
"""

import array
from collections.abc import Callable

from pyllama.constraints.gbnf.analysis import analyse
from pyllama.constraints.gbnf.parser import parse
from pyllama.constraints.gbnf.program import assemble

__all__ = ["compile_grammar"]


def compile_grammar(
    text: str, token_id: Callable[[str], int | None], n_vocab: int
) -> "array.array[int]":
    """Return the matcher's program for a grammar, or raise `GrammarError`.

    `token_id` resolves a reference such as "<think>", brackets included, to its one token.
    """
    grammar = parse(text, token_id, n_vocab)
    return assemble(grammar, analyse(grammar))
