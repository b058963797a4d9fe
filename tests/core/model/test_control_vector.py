import numpy as np
import pytest

from pyllama import (
    Adapter,
    ClosedError,
    ControlVector,
    Engine,
    ModelLoadError,
    Sampling,
    Session,
    StateError,
)
from pyllama.stores import MemoryStore
from tests.core.support import assert_close, assert_continues, context, feed, fresh, gap, noise
from tests.models import write_gguf, write_lora

TOKENS = noise(60)


def directions(seed=0):
    rows = np.random.default_rng(seed).normal(size=(2, 64)).astype(np.float32)
    rows[0] = 0
    return rows


def write_vector(path, tensors):
    return write_gguf(path, "controlvector", {"controlvector.model_hint": "llama"}, tensors)


def last_output(ctx):
    with ctx.watch("l_out-1") as tensors:
        feed(ctx, TOKENS, logits="all")
    return tensors["l_out-1"]


def test_each_row_is_added_to_its_layers_output(each_kind):
    one, two = directions(1), directions(2)
    scales = {ControlVector(each_kind, one): 2, ControlVector(each_kind, two.tolist()): -0.5}
    steered, plain = (last_output(context(each_kind, adapters=each)) for each in (scales, ()))
    assert_close(steered - plain, 2 * one[1] - 0.5 * two[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_file_is_the_same_as_its_array(plain, tmp_path, dtype):
    rows = directions().astype(dtype)
    path = write_vector(tmp_path / "v.gguf", {"direction.1": rows[1]})
    from_file, from_array = (
        context(plain, adapters=[ControlVector(plain, source)]) for source in (path, rows)
    )
    assert from_file.fingerprint == from_array.fingerprint != context(plain).fingerprint
    assert (feed(from_file, TOKENS) == feed(from_array, TOKENS)).all()


def test_it_is_switched_and_saved_like_an_adapter_and_beside_one(plain, tmp_path):
    rows, lora = directions(), Adapter(plain, write_lora(tmp_path / "a.gguf", plain.path))
    ctx, tokens = context(plain), list(TOKENS)
    feed(ctx, tokens)
    with ControlVector(plain, rows) as vector:
        rows[:] = 0  # it has a copy
        for adapters in [vector], [vector, lora], [lora], {vector: -1}, []:
            state = ctx.memory.save()
            ctx.set_adapters(adapters)
            with pytest.raises(StateError, match="other adapters"):
                ctx.memory.restore(state)
            assert_continues(ctx, tokens, adapters=adapters)
            tokens.append(7)
            assert (gap(ctx.logits(), fresh(plain, tokens)) > 0.1) == bool(adapters)
        ctx.set_adapters({vector: 3})
    assert [(type(each), scale) for each, scale in ctx.adapters.items()] == [(ControlVector, 3)]
    with pytest.raises(ClosedError):
        context(plain, adapters=[vector])


def test_a_session_keeps_it_when_it_grows_and_when_it_is_copied(tiny_with):
    model = tiny_with(metadata={"{arch}.context_length": 2**14})
    adapters, tokens = [ControlVector(model, directions())], noise(4200)
    with Session(model, n_threads=1, adapters=adapters) as session:
        session.advance(tokens[:10])
        session.advance(tokens[10:-1])
        with session.deep_copy() as copy:
            for each in session, copy:
                each.advance(tokens[-1:])
                assert_close(each.logits(), fresh(model, tokens, adapters=adapters))


def test_an_engine_steers_each_request_and_shares_a_cache_only_among_equals(plain):
    one, same, other = (ControlVector(plain, directions(seed)) for seed in (1, 1, 2))
    sets, store = [[], [one], {one: 2}, [other]], MemoryStore(2**24)
    sampling = Sampling(0, ignore_eos=True, logprobs=0)
    with Engine(plain, 1024, store=store, n_threads=1) as engine:
        started = [engine.submit(TOKENS, 20, sampling, adapters=each) for each in sets]
        results = [each.result() for each in started]
    assert [result.cached_tokens for result in results] == [0, 0, 0, 0]
    for adapters, result in zip(sets, results, strict=True):
        logits = fresh(plain, [*TOKENS, *result.tokens[:-1]], adapters=adapters)
        assert logits.argmax() == result.tokens[-1]
    assert len({tuple(result.tokens) for result in results}) == 4
    with Engine(plain, 1024, store=store, n_threads=1) as engine:
        found = [engine.submit(TOKENS, 1, adapters={same: s}).result() for s in (1, 3)]
    assert [result.cached_tokens for result in found] == [59, 0]


def test_a_layer_that_cannot_be_steered_is_reported(plain, tmp_path):
    with pytest.warns(UserWarning, match="cannot steer layer 0"):
        ControlVector(plain, np.ones((2, 64)))
    path = write_vector(tmp_path / "v.gguf", {"direction.2": directions()[1]})
    with pytest.warns(UserWarning, match="the last layer is 1"):
        ControlVector(plain, path)


def test_misuse(plain, tiny_of, tmp_path):
    for source, message in (np.zeros((3, 64)), r"shape \(2, 64\)"), ([[np.nan]], "NaN"):
        with pytest.raises(ValueError, match=message):
            ControlVector(plain, source)
    with pytest.raises(ValueError, match="generates text"):
        ControlVector(tiny_of("encoder"), directions())
    with pytest.raises(ValueError, match="cannot steer t5"):
        ControlVector(tiny_of("t5"), directions())
    with pytest.raises(ValueError, match="another model"):
        context(plain, adapters=[ControlVector(tiny_of("sliding"), directions())])
    row = directions()[1]
    cut = write_vector(tmp_path / "cut.gguf", {"direction.1": row})
    cut.write_bytes(cut.read_bytes()[:-40])
    for path, message in [
        (write_lora(tmp_path / "lora.gguf", plain.path), "load a LoRA as an Adapter"),
        (write_vector(tmp_path / "a.gguf", {"direction.1": row[:32]}), "32 numbers for layer 1"),
        (write_vector(tmp_path / "b.gguf", {"direction.9": row}), "has 2 layers of 64"),
        (write_vector(tmp_path / "c.gguf", {}), "no directions"),
        (write_vector(tmp_path / "d.gguf", {"direction.1": row.astype("f8")}), "not in F32"),
        (cut, "cut off|damaged"),
    ]:
        with pytest.raises(ModelLoadError, match=message):
            ControlVector(plain, path)
