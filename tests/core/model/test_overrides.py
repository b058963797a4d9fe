import pytest

from pyllama import Sampling, Session, StateError
from tests.core.support import BOS, assert_close, fresh, noise


def test_an_override_acts_as_if_the_file_had_it(tiny_of, tiny_with):
    changes = {"llama.rope.freq_base": 50.0, "llama.context_length": 300}
    changes["tokenizer.ggml.add_bos_token"] = not tiny_of().tokenize("")
    changes["tokenizer.chat_template"] = "{{ messages[0].content }}" + "." * 200
    model, written = tiny_of(kv_overrides=changes), tiny_with(metadata=changes)
    assert (model.n_ctx_train, model.metadata["llama.context_length"]) == (300, "300")
    assert model.tokenize("") == written.tokenize("") != tiny_of().tokenize("")
    assert model.tokenize("") in ([], [BOS])
    assert model.chat_template == written.chat_template
    assert_close(fresh(model, noise(50)), fresh(written, noise(50)))
    with pytest.raises(StateError, match="another model"):
        Session(model).restore(Session(tiny_of()).save())


def test_an_override_that_llama_cpp_would_ignore_is_reported(tiny_of):
    with pytest.raises(TypeError, match=r"freq_base.* float"):
        tiny_of(kv_overrides={"llama.rope.freq_base": 50})
    with pytest.warns(UserWarning, match="rope.frequency"):
        model = tiny_of(kv_overrides={"llama.rope.frequency": 1.0})
    assert "llama.rope.frequency" not in model.metadata
    for bad in ({"a" * 128: 1}, {"": 1}, {"a": "b" * 128}, {"a": 2**40}, {"a\0": 1}):
        with pytest.raises(ValueError, match="kv_overrides"):
            tiny_of(kv_overrides=bad)
    for bad in ({"a": [1]}, {1: 1}, ["a=1"]):
        with pytest.raises(TypeError, match="kv_overrides"):
            tiny_of(kv_overrides=bad)


def test_the_files_own_sampling_defaults(tiny_of, tiny_with):
    own = {"temp": 0.5, "top_k": -1, "penalty_repeat": 1.25, "min_p": 0.0}
    model = tiny_with(metadata={f"general.sampling.{key}": value for key, value in own.items()})
    wanted = Sampling(temperature=0.5, top_k=0, repeat_penalty=1.25, min_p=0.25, seed=1)
    assert Sampling.from_model(model, min_p=0.25, seed=1) == wanted
    assert Sampling.from_model(tiny_of()) == Sampling()
