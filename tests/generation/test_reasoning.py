"""`reasoning_effort` and `reasoning_budget`, with real templates."""

import numpy as np
import pytest

import pyllama
from pyllama import Engine, Sampling, Session
from tests.chat.templates import every_template, markers, template_source, write_model
from tests.chatting import REASONING_TEMPLATE, TOOLS, prepare, user
from tests.scripted_model import write_scripted_model

HI = [user("Hi")]


def load(name, folder):
    source = template_source(name)
    endings = [each for each in ["</assistant>", "<|eot|>"] if each in source]
    control = [*markers(source), "<|flush|>"]
    return pyllama.Model(write_model(folder / "model.gguf", source, control, endings))


def beginning_with(model, text):
    """Sampling that writes this, and then x where it may, and ends as soon as it may after that."""
    start = model.tokenize(text, add_special=False, parse_special=True)

    def choose(candidates, so_far):
        allowed = np.isfinite(candidates["logit"])
        if len(so_far) < len(start):
            return start[len(so_far)]
        preferred = [*model.special_tokens.endings] if len(so_far) > 40 else []
        preferred += [*b'x"}', *range(33, len(allowed)), *range(33)]
        return next(token for token in preferred if allowed[token])

    return Sampling(custom=choose)


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("Qwen-Qwen3-0.6B", "none", {"enable_thinking": False}),
        ("Qwen-Qwen3-0.6B", "low", {"enable_thinking": True}),
        ("HuggingFaceTB-SmolLM3-3B", "none", {"enable_thinking": False}),
        ("google-gemma-4-31B-it", "high", {"enable_thinking": True}),
        ("google-gemma-4-31B-it", "none", {"enable_thinking": False}),
        ("ibm-granite-granite-3.3-2B-Instruct", "medium", {"thinking": True}),
        ("ByteDance-Seed-OSS", "none", {"thinking_budget": 0}),
        ("openai-gpt-oss-120b", "high", {"reasoning_effort": "high"}),
        ("openai-gpt-oss-120b", "minimal", {"reasoning_effort": "low"}),
        ("tencent-Hy3", "none", {"reasoning_effort": "no_think"}),
        ("tencent-Hy3", "minimal", {"reasoning_effort": "low"}),
        ("Kimi-K3", "xhigh", {"thinking_effort": "high"}),
        ("google-gemma-2-2b-it", "high", {}),
    ],
)
def test_an_effort_sets_the_templates_own_variables(name, effort, variables, tmp_path):
    with load(name, tmp_path) as model:
        wanted = prepare(model, HI, template_variables=variables).prompt
        assert prepare(model, HI, reasoning_effort=effort).prompt == wanted
        assert model.chat_prompt(HI, reasoning_effort=effort) == wanted


def test_reasoning_that_a_template_shows_only_beside_calls_is_read_with_no_tools(tmp_path):
    with load("google-gemma-4-31B-it", tmp_path) as model, Session(model, n_threads=1) as session:
        sampling = beginning_with(model, "<|channel>thought\nHm.<channel|>Yes")
        result = session.chat(HI, sampling=sampling, reasoning_effort="high").result()
    assert (result.message["reasoning_content"], result.text[:3]) == ("Hm.", "Yes")


def test_a_variable_of_the_callers_replaces_the_efforts(tmp_path):
    with load("openai-gpt-oss-120b", tmp_path) as model:
        own = {"template_variables": {"reasoning_effort": "low"}}
        both = prepare(model, HI, reasoning_effort="high", **own)
        assert both.prompt == prepare(model, HI, **own).prompt


@pytest.mark.parametrize("name", every_template(but="Qwen3-ASR"))
def test_the_answer_follows_the_budget(name, tmp_path):
    with load(name, tmp_path) as model, Session(model, n_ctx=8192, n_threads=1) as session:
        for options in ({}, {"tools": TOOLS, "tool_choice": "required"}):
            options |= {"reasoning_effort": "high"}
            parser = (chat := prepare(model, HI, **options)).parser()
            if not (reasoning := chat._syntax.reasoning):
                assert not prepare(model, HI, reasoning_budget=5, **options).reasoning_closer
                continue
            opener = "" if parser.section.name == "REASONING" else reasoning.opener
            sampling = beginning_with(model, chat._syntax.controls.spell(opener))
            result = session.chat(
                HI, reasoning_budget=5, max_tokens=300, sampling=sampling, **options
            ).result()
            assert result.message["reasoning_content"] in ("xxxx", "xxxxx")
            assert result.message.get("tool_calls") if "tools" in options else "x" in result.text


@pytest.mark.parametrize(
    ("name", "opener"),
    [
        ("StepFun3.5-Flash", ""),
        ("Kimi-K2-Thinking", "<think>"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>"),
    ],
)
def test_none_holds_where_the_template_has_no_switch(name, opener, tmp_path):
    with load(name, tmp_path) as model, Session(model, n_ctx=8192, n_threads=1) as session:
        sampling = beginning_with(model, opener)
        assert (
            "reasoning_content"
            in session.chat(HI, max_tokens=60, sampling=sampling).result().message
        )
        result = session.chat(
            HI, max_tokens=60, sampling=sampling, reasoning_effort="none"
        ).result()
    assert result.message == {"role": "assistant", "content": "x" * len(result.text)}
    assert result.text


@pytest.mark.parametrize("kind", [Session, Engine])
@pytest.mark.parametrize("speculate", [False, True])
def test_the_model_goes_on_from_the_tokens_that_were_written_for_it(tiny_with, kind, speculate):
    template = REASONING_TEMPLATE.replace("{% if enable_thinking is false %}", "<think>{% if 0 %}")
    model = tiny_with(metadata={"tokenizer.chat_template": template})
    ascii_only = dict.fromkeys([*range(128, 256), *range(277, 281), ord("<")], -np.inf)
    with kind(model, n_ctx=512, n_threads=1, speculate=speculate) as source:
        free = source.chat(
            HI, max_tokens=20, sampling=Sampling(temperature=0, logit_bias=ascii_only)
        )
        free = free.result().tokens
        sampling = Sampling(temperature=0, logit_bias=ascii_only, logprobs=1)
        result = source.chat(HI, max_tokens=60, sampling=sampling, reasoning_budget=20).result()
    closer = model.tokenize("\n</think>", add_special=False)
    n_reasoning = 20 + len(closer)
    assert result.tokens[:n_reasoning] == free + closer
    assert (result.reasoning_tokens, len(result.logprobs)) == (n_reasoning, 60)
    with Session(model, n_ctx=512, n_threads=1) as fresh:
        fresh.advance(model.chat_prompt(HI) + free + closer)
        assert fresh.complete(5, sampling).result().tokens == result.tokens[n_reasoning:][:5]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"reasoning_effort": "huge"}, ValueError),
        ({"reasoning_budget": -1}, ValueError),
        ({"reasoning_budget": "9"}, TypeError),
    ],
)
def test_a_bad_value_is_named(tiny, options, error):
    with pytest.raises(error, match=next(iter(options))):
        prepare(tiny, HI, **options)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "StepFun3.5-Flash"])
def test_a_constrained_answer_is_not_taken_for_the_reasoning_that_a_prompt_opens(name, tmp_path):
    def message(**constraint):
        return session.chat(HI, sampling=Sampling(**constraint)).result().message

    with load(name, tmp_path) as model, Session(model, n_threads=1) as session:
        assert message(json_schema={"const": 1}) == {"role": "assistant", "content": "1"}
        assert message(grammar='root ::= "yes"') == {"role": "assistant", "content": "yes"}
        assert message(grammar='root ::= "Hm</think>yes"')["reasoning_content"] == "Hm"


@pytest.mark.parametrize("kind", [Session, Engine])
def test_a_reply_that_would_end_inside_its_reasoning_goes_on_to_an_answer(tmp_path, kind):
    unclosed = ("<think>It is at six.", " I will say so.")
    path = write_scripted_model(tmp_path / "model.gguf", without_tools=unclosed)
    with pyllama.Model(path) as model, kind(model, n_threads=1) as source:
        grammar = 'root ::= "<think>It is at six. I will say so." ("\\n</think>At six.")?'
        result = source.chat(HI, sampling=Sampling(grammar=grammar)).result()
        assert (result.text, result.finish_reason) == ("At six.", "eos")
        assert result.message["reasoning_content"] == "It is at six. I will say so."
        # Where the caller's grammar has no closer, the end stands.
        grammar = grammar.partition(" (")[0]
        result = source.chat(HI, sampling=Sampling(grammar=grammar)).result()
        assert (result.text, result.finish_reason) == ("", "eos")
