import json

import pytest

from pyllama import Sampler, Sampling
from pyllama.constraints import lark
from pyllama.constraints.lark import Lark, json_value, literal
from pyllama.errors import GrammarError
from tests.components import require_module
from tests.constraints.driving import ENDINGS, IM_END, IM_START, allowed, matches

require_module("llguidance")


def after(model, grammar, tokens=()):
    sampler = Sampler(model, _lark=grammar)
    for token in tokens:
        sampler.accept(token)
    return sampler


def test_control_tokens_go_around_a_json_value(tiny):
    value = json_value(json.dumps({"enum": [1, 2]}))
    sampler = after(tiny, Lark(f"start: <[{IM_START}]> value <[{IM_START}]>\nvalue: {value}"))
    for options in ({IM_START}, set(b"12"), {IM_START}, ENDINGS):
        assert allowed(sampler) == options
        sampler.accept(min(options))


def test_an_ending_can_be_named(tiny):
    assert allowed(after(tiny, Lark(f'start: "a" <[{IM_END}]>'), b"a")) == {IM_END}


@pytest.mark.parametrize("text", ["<|im_start|>", f"<[{IM_START}]>", '"\\\n\0\x7f é🦙', ""])
def test_a_users_text_stays_text(tiny, text):
    grammar = Lark(f'start: {literal(text)} "!"')
    assert IM_START not in allowed(after(tiny, grammar))
    assert matches(after(tiny, grammar), text + "!")
    constant = Lark(f"start: {json_value(json.dumps({'const': text}))}")
    assert IM_START not in allowed(after(tiny, constant, b'"'))


def test_a_grammar_is_idle_until_the_whole_trigger_has_come(tiny):
    sampler = after(tiny, Lark('start: "x"', trigger=(1, 1, IM_START)))
    for token in (1, IM_START, 1, 1, 1, IM_START):
        assert sampler.allowed().all()
        clone = sampler.clone()
        sampler.accept(token)
    assert allowed(sampler) == {ord("x")}
    assert clone.allowed().all()
    clone.accept(IM_START)
    assert allowed(clone) == {ord("x")}
    sampler.reset()
    assert sampler.allowed().all()


@pytest.mark.parametrize(
    ("grammar", "error", "message"),
    [
        (Lark("start: nothing", subject="tool call"), GrammarError, "the tool call cannot be"),
        (Lark("start: nothing", trigger=(1,)), GrammarError, "nothing"),
        (Lark("start: <[99999]>"), GrammarError, "99999"),
        (Lark('start: "x"', trigger=(99999,)), ValueError, "not in this model's vocabulary"),
    ],
)
def test_a_mistake_is_refused_up_front(tiny, grammar, error, message):
    with pytest.raises(error, match=message):
        after(tiny, grammar)


def test_a_lark_grammar_does_not_replace_the_samplings_own_constraint(tiny):
    with pytest.raises(ValueError, match="leave one out"):
        Sampler(tiny, Sampling(grammar='root ::= "x"'), _lark=Lark('start: "x"'))


def test_a_library_without_the_c_api_is_refused(tiny, monkeypatch):
    other = require_module("_cffi_backend").__file__
    monkeypatch.setattr("llguidance._lib.__file__", other)
    assert lark.llguidance_library("grammar") == other.encode()
    with pytest.raises(ImportError, match=r"lacks llg_get_version; run: pip install"):
        after(tiny, Lark('start: "x"'))
