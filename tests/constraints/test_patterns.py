"""Look-aheads at the start of a pattern, which become patterns of their own."""

import itertools
import re

import pytest

from pyllama.constraints.json_schema.patterns import Searcher, split_look_aheads
from pyllama.errors import GrammarError
from tests.components import require_module
from tests.constraints.driving import sampler_after

require_module("llguidance")

TEXTS = ["".join(text) for n in range(5) for text in itertools.product("ab.\n", repeat=n)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*b)a",
        r"^(?=a|b$)",
        r"^(?=.{1,3}$)(?=(a|\.)b)(?:a|.b)",
        r"^(?=[)|a])[ab]+$",
        r"^(?!a)",
        r"^(?!\.a\.).+$",
        r"^(?!.*a)",
        r"^(?!\.)(?!.*\.\.)",
    ],
)
def test_the_pieces_mean_just_what_the_pattern_does(pattern):
    pieces, searcher = split_look_aheads(pattern), Searcher()
    for text in TEXTS:
        expected = bool(re.search(pattern.replace("$", r"\Z"), text))
        assert all(searcher.search(piece, text) for piece in pieces) == expected, text


@pytest.mark.parametrize(
    "pattern", ["^(?=a)a|b", "^(?=a)?b", "^a(?=b)", "^(?![ab])", "^(?!.*ab)", "^(?=a(?!b))"]
)
def test_any_other_look_ahead_is_refused(tiny, pattern):
    with pytest.raises(GrammarError, match="look-around"):
        sampler_after(tiny, json_schema={"type": "string", "pattern": pattern})


def test_look_aheads_count_towards_the_limit_on_patterns(tiny):
    pattern = "^" + "".join(f"(?=.*a.{{{n}}}b)" for n in range(30))
    with pytest.raises(GrammarError, match="limit of 16"):
        sampler_after(tiny, json_schema={"type": "string", "pattern": pattern})
