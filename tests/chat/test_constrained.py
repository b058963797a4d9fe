"""The grammar allows what a template writes, and whatever it allows is a valid reply."""

import json
import random

import numpy as np
import pytest

import pyllama
from pyllama.chat import ChatFormat
from tests.chat.replies import (
    QUESTION,
    THOUGHT,
    TOOLS,
    assistant,
    call,
    meaning,
    thinking,
    tokens_of,
    tool,
    written,
)
from tests.chat.templates import every_template, markers, template_source, write_model
from tests.chatting import prepare
from tests.components import require_module

jsonschema = require_module("jsonschema")

STRICT = [
    tool(
        "book",
        {
            "code": {"type": "string", "pattern": "^[0-9]{1,3}$"},
            "note": {"type": "string"},
            "kind": {"enum": ["a", "a b", "1", 2, None]},
            "seats": {"type": "integer", "minimum": 1, "maximum": 99},
            "names": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        },
        ["code", "seats"],
    ),
    tool("book_all", {}),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in STRICT}
CALL = assistant(None, THOUGHT, [call("book", code="007", note="x <y> z", seats=2)])
EXITS = ['"]', "</think>", "</thinking>"]
"""What ends a string, a list or reasoning that a random reply has begun."""
ANSWER = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture(scope="module", params=every_template(but="Qwen3-ASR"))
def models(request, tmp_path_factory):
    """The template on a model whose tags are control tokens, and on one where they are text."""
    source, folder = template_source(request.param), tmp_path_factory.mktemp("chat")
    controls = sorted({tuple(markers(source, tags)) for tags in (True, False)})
    # As in the real vocabularies. With <|flush|>, llama.cpp does not take <|end|> for an ending.
    endings = [each for each in ["</assistant>", "<|eot|>"] if each in source]
    loaded = [
        pyllama.Model(write_model(folder / f"{len(c)}.gguf", source, [*c, "<|flush|>"], endings))
        for c in controls
    ]
    yield loaded
    for model in loaded:
        model.close()


def sampler_for(model, **options):
    chat = prepare(model, QUESTION, template_variables=thinking(model), **options)
    return pyllama.Sampler(model, _lark=chat.lark)


def parse(model, tokens, tools):
    return ChatFormat(model).parse(tokens, QUESTION, tools, template_variables=thinking(model))


def may_end(model, sampler):
    return sampler.allowed()[list(model.special_tokens.endings)].any()


def allowed_part(model, sampler, tokens):
    """Those up to the first that the grammar refuses, or that ends generation."""
    taken = []
    for token in tokens:
        if token in model.special_tokens.endings or not sampler.allowed()[token]:
            break
        sampler.accept(token)
        taken.append(token)
    return taken


def wander(model, sampler, pieces, rng, start=()):
    """A random reply under the grammar, mixed from single tokens and runs of `pieces`."""
    tokens = allowed_part(model, sampler, start)
    exits = [tokens_of(model, each) for each in EXITS]
    while not may_end(model, sampler):
        assert len(tokens) < 20_000, repr(model.detokenize(tokens, special=True))
        at = rng.randrange(len(pieces))
        run = pieces[at : at + rng.randrange(1, 60)] if rng.random() < 0.7 else rng.choice(exits)
        run = allowed_part(model, sampler, run)
        tokens += run or allowed_part(model, sampler, [rng.choice(options(sampler))])
    return tokens


def meant(model, sampler, text):
    """What is drawn for a model that is set on this text, and would least of all end its turn."""
    drawn = []
    for token in tokens_of(model, text):
        logits = np.zeros(model.n_vocab, np.float32)
        logits[list(model.special_tokens.endings)], logits[token] = -30, 30
        drawn.append(sampler.sample_logits(logits))
        if drawn[-1] in model.special_tokens.endings:
            break
    return drawn


def options(sampler):
    return np.flatnonzero(sampler.allowed()).tolist()


def assert_valid_calls(model, tokens):
    _, _, calls = meaning(parse(model, tokens, STRICT))
    assert calls, repr(model.detokenize(tokens, special=True))
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    return calls


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_templates_own_call_is_allowed(models, choice):
    for model in models:
        text, expected = written(model, CALL, TOOLS)
        sampler = sampler_for(model, tools=TOOLS, tool_choice=choice)
        taken = allowed_part(model, sampler, tokens_of(model, text))
        assert may_end(model, sampler), f"{model.detokenize(taken, special=True)!r} of {text!r}"
        assert meaning(parse(model, taken, TOOLS)) == expected


def test_prose_after_the_templates_own_call_makes_no_other(models):
    for model in models:
        text, expected = written(model, CALL, TOOLS)
        taken = allowed_part(model, sampler_for(model, tools=TOOLS), tokens_of(model, text))
        text = model.detokenize(taken, special=True).rstrip()
        drawn = meant(model, sampler_for(model, tools=TOOLS), f"{text}\nIt is booked.")
        assert drawn[-1] in model.special_tokens.endings
        assert meaning(parse(model, drawn, TOOLS)) == expected


def test_plain_text_is_allowed_beside_tools(models):
    for model in models:
        text, expected = written(model, assistant('{"name": "Bob"} <b> é', THOUGHT), TOOLS)
        sampler = sampler_for(model, tools=TOOLS)
        taken = allowed_part(model, sampler, tokens_of(model, text))
        assert may_end(model, sampler), f"{model.detokenize(taken, special=True)!r} of {text!r}"
        assert meaning(parse(model, taken, TOOLS)) == expected


def test_a_required_call_fits_its_schema(models):
    rng = random.Random(0)
    for model in models:
        pieces = tokens_of(model, written(model, CALL, STRICT)[0])
        sampler = sampler_for(model, tools=STRICT, tool_choice="required")
        for _ in range(4):
            assert_valid_calls(model, wander(model, sampler.clone(), pieces, rng))


def test_a_call_that_has_begun_fits_its_schema(models):
    rng = random.Random(0)
    for model in models:
        text = written(model, CALL, STRICT)[0]
        begun = text.partition("007")[0] + "no"
        pieces, start = (tokens_of(model, it) for it in (text, begun))
        tokens = wander(model, sampler_for(model, tools=STRICT), pieces, rng, start)
        assert assert_valid_calls(model, tokens)[0][0] == "book"


def test_an_answer_is_constrained_and_its_reasoning_is_not(models):
    for model in models:
        text, (_, reasoning, _) = written(model, assistant("Yes", THOUGHT))
        sampler = sampler_for(model, response_format=ANSWER)
        pieces = tokens_of(model, '{"ok":true}')
        tokens = wander(model, sampler, pieces, random.Random(0), tokens_of(model, text))
        content, found, _ = meaning(parse(model, tokens, None))
        jsonschema.validate(json.loads(content), ANSWER)
        assert found == reasoning or not reasoning
