"""`n_ctx` is what all requests share. One request gets no more than the model was trained on."""

import pytest

from pyllama import ContextFullError, Engine, Model, Sampling
from tests.chatting import user
from tests.models import write_model

TRAINED, N_CTX = 100, 1024
SHORT = {"{arch}.context_length": TRAINED}
YARN = {
    "{arch}.rope.scaling.type": "yarn",
    "{arch}.rope.scaling.factor": 4.0,
    "{arch}.rope.scaling.original_context_length": TRAINED,
}
ENDLESS = Sampling(temperature=0, ignore_eos=True)


@pytest.mark.parametrize("kind", ["plain", "sliding", "recurrent", "hybrid"])
def test_a_prompt_is_refused_and_an_answer_ends_there(tiny_with, kind):
    with Engine(tiny_with(kind, metadata=SHORT), N_CTX, n_threads=1) as engine:
        for prompt in ([1] * TRAINED, [1] * 2 * TRAINED):
            with pytest.raises(ContextFullError, match=r"100.*trained on") as caught:
                engine.submit(prompt)
            assert "raise n_ctx" not in str(caught.value)
        completions = [engine.submit([token] * 90, sampling=ENDLESS) for token in range(4)]
        for result in (each.result() for each in completions):
            assert (len(result.tokens), result.finish_reason) == (10, "context_full")


def test_a_chat_is_refused_or_loses_its_oldest_turns(tiny_with):
    messages = [user("x" * 30), {"role": "assistant", "content": "y" * 30}] * 2 + [user("z")]
    with Engine(tiny_with(metadata=SHORT), N_CTX, n_threads=1) as engine:
        with pytest.raises(ContextFullError, match=r"trained on.*drop_oldest") as caught:
            engine.chat(messages)
        assert "raise n_ctx" not in str(caught.value)
        result = engine.chat(messages, drop_oldest=True, sampling=ENDLESS).result()
    assert result.dropped_messages and result.prompt_tokens + len(result.tokens) == TRAINED


@pytest.mark.parametrize("n_ctx", [None, N_CTX])
def test_max_length_lowers_it_and_never_lifts_it(tiny_with, n_ctx):
    model = tiny_with(metadata=SHORT)
    with Engine(model, n_ctx, n_threads=1, max_length=20) as engine:
        with pytest.raises(ContextFullError, match=r"20, which is the engine's max_length"):
            engine.submit([1] * 20)
        result = engine.submit([1] * 15, sampling=ENDLESS).result()
        assert (len(result.tokens), result.finish_reason) == (5, "context_full")
    with Engine(model, n_ctx, n_threads=1, max_length=2 * TRAINED) as engine:
        assert engine.max_length == TRAINED


def test_drafts_do_not_pass_it(tiny_with, tiny_of):
    with Engine(tiny_with(metadata=SHORT), N_CTX, n_threads=1, speculate=tiny_of()) as engine:
        assert len(engine.submit([1], sampling=ENDLESS).result().tokens) == TRAINED - 1


@pytest.mark.parametrize(
    ("metadata", "overrides", "params", "length"),
    [
        ({}, {}, {"n_ctx": None}, TRAINED),  # though the context is padded to 256
        ({}, {}, {"rope_freq_scale": 0.25}, N_CTX),
        ({}, {}, {"rope_freq_scale": 0.25, "rope_scaling_type": "yarn"}, N_CTX),
        ({}, {}, {"rope_freq_base": 1e7}, N_CTX),
        ({}, {}, {"rope_freq_scale": 1.0}, TRAINED),
        ({}, {}, {"rope_scaling_type": "yarn"}, TRAINED),
        ({}, {}, {"rope_freq_scale": 0.25, "rope_scaling_type": "none"}, TRAINED),
        ({}, {"llama.rope.scaling.factor": 4.0}, {}, N_CTX),
        ({}, {"llama.context_length": 300}, {}, 300),
        (YARN, {}, {}, 4 * TRAINED),
        (YARN, {}, {"rope_scaling_type": "none"}, TRAINED),
        (YARN | {"{arch}.context_length": 4 * TRAINED}, {}, {}, 4 * TRAINED),
        ({"{arch}.rope.scaling.factor": 4.0}, {}, {}, TRAINED),  # which counts it in already
    ],
)
def test_only_scaling_lifts_the_limit(tmp_path, metadata, overrides, params, length):
    path = write_model(tmp_path / "model.gguf", metadata=SHORT | metadata)
    with Engine(Model(path, kv_overrides=overrides), **{"n_ctx": N_CTX} | params) as engine:
        assert engine.max_length == length
        assert engine.submit([1] * (length - 1)).result().finish_reason == "context_full"


def test_a_model_with_no_rope_cannot_be_scaled(tiny_with):
    with pytest.warns(UserWarning, match="rope_freq_scale has no effect"):
        engine = Engine(tiny_with("recurrent", metadata=SHORT), N_CTX, rope_freq_scale=0.25)
    with engine:
        assert engine.max_length == TRAINED
