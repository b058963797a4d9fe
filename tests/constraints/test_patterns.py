"""Look-aheads at the start of a pattern, which become patterns of their own."""

import itertools
import re

import pytest

from pyllama.constraints.json_schema.patterns import split_look_aheads, without_assertions
from pyllama.constraints.json_schema.searching import Searcher, can_be_searched, is_regular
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


@pytest.mark.parametrize(
    "pattern",
    [
        r"^a(?=b)",
        r"(?<!a)b$",
        r"^(?!.*(.)\1)[ab.]+$",
        r"^(a|b)\1",
        r"\ba\b",
        r"^(?![(a])?(?!(b))\.",
    ],
)
def test_a_pattern_that_needs_backtracking_is_searched_and_loosened(pattern):
    loose, searcher = without_assertions(pattern), Searcher()
    assert not is_regular(pattern) and is_regular(loose)
    for text in TEXTS:
        expected = bool(re.search(pattern.replace("$", r"\Z"), text))
        assert searcher.search(pattern, text) == expected, text
        assert searcher.search(loose, text) or not expected, text


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        (r"^[\w-.]+$", "a-.", "é"),
        (r"^[\W]\d$", "é1", "é٣"),
        (r"^a$", "a", "a\n"),
        (r"^(?<x>a)?b\k<x>$", "b", "ab"),
        (r"^[^]\u{1F999}\p{Lu}\cJ$", "\n🦙É\n", "\n🦙é\n"),
        (r"^a{e}$", "a{e}", "b"),
    ],
)
def test_backtracking_speaks_javascripts_dialect(pattern, matching, other):
    found = [Searcher().search(f"(?<!x){pattern}", text) for text in (matching, other)]
    assert found == [True, False]


@pytest.mark.parametrize(
    "pattern", ["(", "(?:a{1000}){1000}", "(?:" * 40 + "a" + ")+" * 40, "(?R)", "(?x)a{1 0}"]
)
def test_a_pattern_that_is_malformed_or_would_fill_memory_is_not_compiled(pattern):
    assert not can_be_searched(f"(?<!x){pattern}")
