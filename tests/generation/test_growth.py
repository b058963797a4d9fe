"""With no `n_ctx`, the cache of a session or an engine grows, and no answer shows it."""

from types import SimpleNamespace

import numpy as np
import pytest

from pyllama import Adapter, ContextFullError, Engine, Image, Model, Sampling, Session, State
from pyllama.core.context import capacity, footprint, growing
from pyllama.core.context.capacity import FIRST_CELLS
from pyllama.core.context.growing import GrowingContext
from pyllama.core.model.footprint import Place
from pyllama.engine.cache import KEPT_CELLS
from pyllama.engine.layout import choose_layout
from pyllama.errors import NativeError
from pyllama.raw import lib
from pyllama.stores import MemoryStore
from pyllama.testing.models.llama import HEAD_SIZE
from pyllama.testing.models.projector import VISION_KINDS
from tests.chatting import user
from tests.core.support import assert_close, assert_continues, feed, gap, noise, run_python
from tests.generating import PATIENCE, SamplingPause, assert_greedy, fresh_logits
from tests.models import GENERATING_KINDS, read_gguf, write_gguf, write_lora, write_model
from tests.pictures import picture

TRAINED = 16384
LONG = {"{arch}.context_length": TRAINED}
ENDLESS = Sampling(temperature=0, ignore_eos=True)


@pytest.fixture(autouse=True)
def small_start(monkeypatch):
    """Tiny models start with as few cells as large ones do."""
    monkeypatch.setattr(capacity, "FIRST_BYTES", 0)


@pytest.fixture(scope="module")
def long_paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return {kind: write_model(folder / kind, kind, metadata=LONG) for kind in GENERATING_KINDS}


@pytest.fixture(params=GENERATING_KINDS)
def any_long(request, long_paths):
    return Model(long_paths[request.param])


@pytest.fixture
def long(long_paths):
    return Model(long_paths["plain"])


@pytest.fixture
def memory(monkeypatch):
    """A machine on which a cache may have `memory.cells`, or its share of them."""
    machine = SimpleNamespace(cells=2048)

    def fits(_, cells, share):
        return cells <= machine.cells * share / capacity.NEEDED_SHARE

    monkeypatch.setattr(capacity.Capacity, "_fits", fits)
    return machine


def decoded_tokens(monkeypatch):
    """A list that gets the tokens that each of llama.cpp's contexts had decoded when it grew."""
    counts, grow = [], GrowingContext._grow

    def counting(self, *arguments, **keywords):
        counters = self.performance()
        counts.append(counters.prompt_tokens + counters.generated_tokens)
        return grow(self, *arguments, **keywords)

    monkeypatch.setattr(GrowingContext, "_grow", counting)
    return counts


def test_a_session_answers_exactly_as_one_that_was_large_from_the_start(any_long, monkeypatch):
    outcomes, decoded = [], decoded_tokens(monkeypatch)
    for n_ctx in (None, TRAINED):
        with Session(any_long, n_ctx, n_threads=1) as session:
            assert session.n_ctx == TRAINED
            session.advance(noise(FIRST_CELLS - 10))
            answer = session.complete(30, ENDLESS).result().tokens
            session.advance(noise(800, 1))
            scores = session.score([noise(1100, 2)])
            outcomes.append(np.array([*answer, *session.logits(), *scores]))
    # A window's cells are reused in another order, which changes the rounding.
    assert gap(*outcomes) <= (0.005 if any_long.sliding_window else 0)
    assert decoded[:2] == [FIRST_CELLS, 19]  # nothing was decoded again


def test_only_the_trained_length_limits_a_prompt(long):
    with Engine(long, n_threads=1) as engine, Session(long) as session:
        assert (engine.max_length, engine.stats().cells) == (TRAINED, FIRST_CELLS)
        prompt = noise(7700)
        assert_greedy(long, prompt, engine.submit(prompt, 3).result().tokens)
        for too_long in (engine.submit, lambda _: session.chat([user("x" * TRAINED)])):
            with pytest.raises(ContextFullError, match="trained on") as caught:
                too_long([1] * TRAINED)
            assert "n_ctx" not in caught.value.arguments


def test_a_long_prompt_evicts_nothing_if_the_cache_grows_for_it_anyway(long):
    with Engine(long, n_threads=1) as engine:
        for prompt in (noise(500), noise(4500, 1)):
            engine.submit(prompt, 1).result()
        assert engine.submit([*noise(500), 1], 1).result().cached_tokens == 500


def test_a_cache_of_small_cells_starts_with_more_of_them(long, f16_path, monkeypatch):
    monkeypatch.undo()
    for model, cells in ((long, 4096), (Model(f16_path), 3072)):
        with Engine(model) as engine:
            assert engine.stats().cells == cells


def test_a_given_size_is_kept(long):
    with Engine(long, 1100, n_threads=1) as engine:
        completions = [engine.submit(noise(1000, seed), None, ENDLESS) for seed in range(2)]
        assert [len(each.result().tokens) for each in completions] == [100, 100]
        assert engine.stats().cells == engine.n_ctx == 1100


def test_streams_and_shared_prefixes_go_on_through_growth(any_long):
    system, pause = noise(700), SamplingPause(at=3)
    prompts = [system + noise(size, size) for size in (20, 30, 40, 1500)]
    with Engine(any_long, n_threads=1) as engine:
        engine.submit(system, 1).result()
        completions = [engine.submit(prompts[0], 20, pause.sampling)]
        completions += [engine.submit(prompt, 150, ENDLESS) for prompt in prompts[1:3]]
        pause.wait()
        assert engine.stats().cells == FIRST_CELLS
        completions.append(engine.submit(prompts[3], 20, ENDLESS))
        pause.open()
        results = [each.result(PATIENCE) for each in completions]
        stats = engine.stats()
    for prompt, result in zip(prompts, results, strict=True):
        assert result.cached_tokens >= 690
        assert_greedy(any_long, prompt, result.tokens)
    assert stats.times_parked == 0 and stats.cells_used < 2700


@pytest.mark.parametrize("params", [{}, {"flash_attn": False}, {"type_k": "q8_0"}])
def test_every_sequence_keeps_its_cells(any_long, params):
    if any_long.is_recurrent and "type_k" in params:
        pytest.skip("it has no keys")
    window = {"swa_full": False} if any_long.sliding_window else {}
    ctx = GrowingContext(any_long, None, 1, {"n_seq_max": 4, "n_threads": 1, **window, **params})
    feed(ctx, noise(50, 3), seq=3)
    feed(ctx, noise(300))
    ctx.memory.copy(0, 1)
    ctx.memory.copy(0, 2)
    feed(ctx, [5, 6], seq=1)
    ctx.memory.remove(3)  # which leaves a hole before the others
    ctx.reserve(2000)
    assert [ctx.memory.cached(seq) for seq in range(4)] == [300, 302, 300, 0]
    for seq, tokens in enumerate([noise(300), [*noise(300), 5, 6], noise(300)]):
        assert_continues(ctx, tokens, seq, **params)


def test_shared_cells_do_not_fill_windows_that_stop_growing(tiny_with):
    model = tiny_with("sliding", metadata=LONG | {"{arch}.attention.sliding_window": 256})
    ctx = GrowingContext(model, None, 1, {"n_seq_max": 2, "n_threads": 1, "swa_full": False})
    feed(ctx, noise(500))
    ctx.memory.copy(0, 1)
    ctx.reserve(4000)
    feed(ctx, noise(1500, 1))
    assert_continues(ctx, noise(500) + noise(1500, 1))
    assert_continues(ctx, noise(500), seq=1)


def test_agents_that_take_turns_keep_their_histories_and_small_jobs_stay_small(long):
    with Engine(long, n_threads=1) as engine:
        for seed in range(60):
            engine.submit(noise(200, seed), 1).result()
        assert engine.stats().cells <= 1.6 * KEPT_CELLS
        histories = [noise(3000, seed) for seed in (100, 101, 102)]
        for history in histories:
            engine.submit(history, 1).result()
        for history in histories:
            assert engine.submit([*history, 1], 1).result().cached_tokens == 3000


def test_adapters_stay_applied(long, tmp_path):
    adapter = Adapter(long, write_lora(tmp_path / "lora.gguf", long.path))
    rows = []
    for n_ctx in (None, 2048):
        with Session(long, n_ctx, n_threads=1, adapters=[adapter]) as session:
            session.advance(noise(500))
            session.advance(noise(700, 1))
            rows.append(session.logits())
    assert gap(*rows) == 0 and gap(rows[0], fresh_logits(long, noise(500) + noise(700, 1))) > 0.1


@pytest.mark.parametrize("kind", VISION_KINDS)
def test_pictures_keep_their_cells_and_positions(vision_paths, kind):
    model = Model(vision_paths[kind][0], mmproj=vision_paths[kind][1])
    tokens = model.prompt_tokens([*noise(12), Image(picture(1)), 5])
    ctx = GrowingContext(model, None, 1, {"n_threads": 1})
    feed(ctx, tokens)
    ctx.reserve(2000)
    assert ctx.memory.cached() == len(tokens)
    assert_continues(ctx, tokens)


@pytest.mark.parametrize("params", [{}, {"n_seq_max": 2, "kv_unified": False}])
def test_a_copy_or_a_state_grows_the_session_that_takes_it(long, params, monkeypatch):
    with Session(long, n_threads=1, **params) as session:
        session.advance(noise(3000))
        monkeypatch.setattr("pyllama.session.sequence.Sequence._decode", None)
        with session.deep_copy() as clone, Session(long, 6144, **params) as fixed:
            fixed.restore(State.from_bytes(clone.save().to_bytes()))
            assert clone.n_ctx == TRAINED and gap(fixed.logits(), session.logits()) == 0


def test_a_stored_conversation_loads_at_any_size(tiny_with):
    """The original length of a YaRN model, unlike a LongRoPE model's, does not change its cache."""
    model = tiny_with(metadata=LONG | {"{arch}.rope.scaling.original_context_length": 2048})
    store, history = MemoryStore(2**26), noise(2500)
    with Engine(model, 4096, store=store, n_threads=1) as engine:
        engine.submit(history, 1, conversation="a").result()
    with Engine(model, store=store, n_threads=1) as engine:
        assert engine.submit([*history, 1], 1, conversation="a").result().cached_tokens == 2500


def test_drafts_do_not_pass_the_cells(long, tiny_of):
    prompt = [1, 2, 3] * 335
    for speculate in (True, tiny_of()):
        with Session(long, n_threads=1, speculate=speculate) as session:
            session.advance(prompt)
            assert_greedy(long, prompt, session.complete(60, ENDLESS).result().tokens)
        with Engine(long, n_threads=1, speculate=speculate) as engine:
            assert_greedy(long, prompt, engine.submit(prompt, 60, ENDLESS).result().tokens)


@pytest.mark.parametrize("trained", [TRAINED, 2048])
def test_longrope_keeps_to_one_set_of_frequencies(tmp_path, trained):
    scaling = {"{arch}.rope.scaling.type": "longrope", "{arch}.context_length": trained}
    scaling["{arch}.rope.scaling.original_context_length"] = 2048
    architecture, fields, weights = read_gguf(write_model(tmp_path / "a.gguf", metadata=scaling))
    for name, factor in (("short", 1), ("long", 8)):
        weights[f"rope_factors_{name}.weight"] = np.full(HEAD_SIZE // 2, factor, np.float32)
    model = Model(write_gguf(tmp_path / "b.gguf", architecture, fields, weights))
    scored = Sampling(temperature=0, logprobs=0)

    def logprobs(size):
        with Engine(model, size, n_threads=1) as engine:
            results = [engine.submit(noise(900, seed), 1, scored).result() for seed in range(4)]
        return np.array([each.logprobs[0].logprob for each in results])

    assert_close(logprobs(None), logprobs(trained))
    assert gap(logprobs(2048), logprobs(4096)) > 0.05


def test_a_session_that_runs_out_of_memory_loses_nothing(long, memory):
    with Session(long, n_threads=1) as session:
        session.advance(noise(2000))
        logits = session.logits()
        with pytest.raises(ContextFullError, match=r"2100 tokens do not fit in 2048.*memory"):
            session.advance(noise(100))
        assert session.tokens == noise(2000) and gap(session.logits(), logits) == 0
        result = session.complete(sampling=ENDLESS).result()
        assert (len(result.tokens), result.finish_reason) == (49, "context_full")
        memory.cells = 4096
        assert_greedy(long, noise(2000), result.tokens + session.complete(9).result().tokens)


def test_an_engine_takes_what_there_is_memory_for(long, memory):
    turns = [user("x" * 300), {"role": "assistant", "content": "y" * 300}] * 5 + [user("z")]
    with Engine(long, n_threads=1) as engine:
        with pytest.raises(ContextFullError, match=r"2048.*memory for.*drop_oldest"):
            engine.chat(turns)
        assert engine.chat(turns, max_tokens=1, drop_oldest=True).result().dropped_messages
        completions = [engine.submit(noise(2000, seed), None, ENDLESS) for seed in range(3)]
        for result in (each.result(PATIENCE) for each in completions):
            assert (len(result.tokens), result.finish_reason) == (49, "context_full")


def test_memory_that_goes_while_a_request_waits_fails_that_request_alone(long, memory):
    pause = SamplingPause()
    with Engine(long, n_threads=1) as engine:
        first = engine.submit([1], 5, pause.sampling)
        pause.wait()
        large, small = engine.submit(noise(2000), 5), engine.submit([2], 5)
        memory.cells = FIRST_CELLS
        pause.open()
        with pytest.raises(ContextFullError, match="memory"):
            large.result(PATIENCE)
        assert len(first.result().tokens) == len(small.result().tokens) == 5
        assert engine.fault is None


def test_a_stored_conversation_too_long_for_the_memory_is_passed_over(long, memory):
    store, history = MemoryStore(2**26), noise(3000)
    with Engine(long, 4096, store=store, n_threads=1) as engine:
        engine.submit(history, 1, conversation="a").result()
    with Engine(long, store=store, n_threads=1) as engine:
        result = engine.submit(history[:100], 5, conversation="a").result(PATIENCE)
    assert_greedy(long, history[:100], result.tokens)


def test_a_failed_allocation_is_followed_by_a_smaller_one(long, monkeypatch):
    def resize(context, n_ctx, *others):
        if n_ctx > 2048:
            raise NativeError("out of device memory")
        lib.pyllama_context_resize(context, n_ctx, *others)

    native = SimpleNamespace(llama_state_get_size=lib.llama_state_get_size)
    native.pyllama_context_resize = resize
    monkeypatch.setattr(growing, "lib", native)
    with Engine(long, n_threads=1) as engine:
        assert_greedy(long, noise(2000), engine.submit(noise(2000), 5).result(PATIENCE).tokens)
        with pytest.raises(ContextFullError, match="out of device memory"):
            engine.submit(noise(3000), 5).result(PATIENCE)
        assert engine.fault is None and engine.submit([1], 5).result(PATIENCE).tokens
    ctx = GrowingContext(long, None, 1, {})
    assert not ctx.try_reserve(10_000)
    assert ctx.try_reserve(1200), "a failure must not hold up a far smaller growth"


def test_windows_get_no_more_sequences_than_fitting_to_a_gpu_leaves_room_for(tiny_with):
    shape = {"{arch}.context_length": 2**17, "{arch}.attention.sliding_window": 1024}
    assert choose_layout(tiny_with("sliding", metadata=shape), None, None).sequences == 9


def test_growth_counts_the_old_cache_as_free_and_replays_if_no_copy_fits(f16_path, monkeypatch):
    model = Model(f16_path)
    ctx = GrowingContext(model, None, 1, {"n_ubatch": 32})
    feed(ctx, noise(100))
    per_cell, free = 30 * 2 * 3 * 64 * 2, SimpleNamespace(cells=1100)
    monkeypatch.setattr(footprint, "host", lambda: Place(None, free.cells * per_cell))
    assert ctx.capacity.fitting(8192) == 1792  # nine tenths of 1,024 + 1,100, rounded down
    assert not ctx.try_reserve(1100)
    ctx.reserve(1500)
    assert (ctx.cells, ctx.memory.cached()) == (1792, 100)
    monkeypatch.setattr(growing, "NEEDED_SHARE", 1)
    free.cells = 300
    ctx.reserve(2000)
    assert (ctx.cells, ctx.memory.cached(), ctx.memory.tokens()) == (2048, 0, noise(100))


@pytest.mark.parametrize(("spare", "cells"), [(120 << 20, FIRST_CELLS), (-400 << 20, 0)])
def test_an_allocation_that_fails(f16_path, spare, cells):
    """As on a GPU. With too little address space, even the old cache cannot be made again."""
    script = """
        import resource, sys, types, pyllama
        from pyllama.core.context import capacity, growing
        capacity.FIRST_BYTES = 0
        lib, unlimited = growing.lib, resource.getrlimit(resource.RLIMIT_AS)

        def resize(*arguments):
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + int(sys.argv[2]), unlimited[1]))
            try:
                lib.pyllama_context_resize(*arguments)
            finally:
                resource.setrlimit(resource.RLIMIT_AS, unlimited)

        session = pyllama.Session(pyllama.Model(sys.argv[1]), n_threads=1)
        session.advance("The capital of France is")
        tokens = session.tokens
        growing.lib = types.SimpleNamespace(
            llama_state_get_size=lib.llama_state_get_size, pyllama_context_resize=resize
        )
        try:
            session.advance([9] * 8000)
        except pyllama.ContextFullError as error:
            assert "could not grow" in str(error) and session.tokens == tokens
            print(session._call(lambda sequence: sequence.capacity.cells))
        growing.lib = lib
        session.truncate(4)
        session.advance(tokens[4:])
        print(session.complete(1).result().text.strip())
    """
    assert run_python(script, f16_path, spare)[:2] == (0, f"{cells}\nParis\n")
