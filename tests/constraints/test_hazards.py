"""Where llama.cpp's own grammar sampler aborts, hangs, prints or goes wrong."""

import re

import pytest

from pyllama.errors import GrammarError
from tests.constraints.driving import ENDINGS, EOS, allowed, generate, matches, sampler_after


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 0.99}])
def test_the_grammar_comes_before_the_other_samplers(tiny, narrowing):
    text = generate(tiny, [97], 9, ENDINGS, grammar="root ::= [0-9]{8}", seed=1, **narrowing)
    assert re.fullmatch("[0-9]{8}", text)


@pytest.mark.parametrize("token", [ord("y"), EOS])
def test_a_forbidden_token_is_refused_and_changes_nothing(tiny, token):
    sampler = sampler_after(tiny, b"x", grammar='root ::= "xz"')
    with pytest.raises(ValueError, match=f"does not allow token {token}"):
        sampler.accept(token)
    assert allowed(sampler) == {ord("z")}


def test_a_sampled_token_advances_the_grammar_only_once(tiny):
    assert generate(tiny, [97], 9, ENDINGS, grammar='root ::= "xxxxxx"') == "xxxxxx"


@pytest.mark.parametrize("grammar", ["", 'root ::= ("a"', 'root ::= root "a" | "b"'])
def test_an_invalid_grammar_raises_and_prints_nothing(tiny, grammar, capfd):
    with pytest.raises(GrammarError, match="line 1, column"):
        sampler_after(tiny, grammar=grammar)
    assert capfd.readouterr() == ("", "")


def test_a_repetition_bound_is_kept_exactly_or_refused(tiny):
    assert allowed(sampler_after(tiny, b"a" * 2000, grammar='root ::= "a"{0,2000}')) == ENDINGS
    with pytest.raises(GrammarError, match="limit of 2000"):
        sampler_after(tiny, grammar='root ::= "a"{0,2001}')


def test_left_recursion_behind_an_empty_rule_is_refused(tiny):
    with pytest.raises(GrammarError, match="left recursion"):
        sampler_after(tiny, grammar='root ::= a root "x" | "y"\na ::= "z"?')


def test_nested_alternatives_that_share_a_prefix_do_not_hang(tiny):
    grammar = 'root ::= open root ")a" | open root ")b" | "x"\nopen ::= "("'
    sampler = sampler_after(tiny, grammar=grammar)
    assert matches(sampler, "(" * 200 + "x" + ")a)b" * 100)
    assert not matches(sampler, "(" * 200 + "x" + ")a)b" * 99)
