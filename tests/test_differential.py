"""Random work at real sizes, on every kind of cache, with all logits set beside a fresh context's.

Texts are several micro-batches long and caches fill up and wrap, because that is where llama.cpp
reuses cells. Each seed draws other batch sizes and another cache layout.
"""

import contextlib
from random import Random

import numpy as np
import pytest

from pyllama import Batch, Context, ContextFullError, Engine, Image, Model, Sampling, Session, State
from pyllama.engine import cache
from pyllama.raw import lib
from pyllama.stores import MemoryStore
from pyllama.testing.models.projector import VISION_KINDS
from tests.generating import PATIENCE, small_window_cache
from tests.models import GENERATING_KINDS, write_model
from tests.pictures import Oracle, picture

TOLERANCE = 0.01
LONGEST = 700
SEQUENCES = 3


def seeds(count):
    """Runs a test with this many seeds. Those after the second are marked as slow."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, count)]
    return pytest.mark.parametrize("seed", [0, 1, *slow])


@pytest.fixture(scope="module", params=[*GENERATING_KINDS, "wide window"])
def model(request, tiny_of, tmp_path_factory):
    if request.param in GENERATING_KINDS:
        return tiny_of(request.param)
    # Losing this window spoils enough tokens to show at the end of a long text.
    wide = {"{arch}.attention.sliding_window": 200}
    return Model(write_model(tmp_path_factory.mktemp("wide") / "wide.gguf", "sliding", 0, wide))


@pytest.fixture(scope="module")
def expected(model):
    """The logits after each of some tokens, from one micro-batch in an empty full-size cache."""
    ctx = Context(model, 1024, n_threads=1, n_batch=1024, n_ubatch=1024, swa_full=True)

    def rows(tokens, last=1):
        batch = Batch(len(tokens))
        batch.add(tokens, logits="all")
        ctx.memory.clear()
        ctx.decode(batch)
        return np.array([ctx.logits(index) for index in range(-last, 0)])

    return rows


def batch_sizes(random, sequences=1):
    """A batch must have a token for each of the context's sequences."""
    n_ubatch = random.choice([3, 7, 32, 100, 256])
    n_batch = n_ubatch * random.choice([1, 3, 8, 60])
    return {"n_ubatch": max(n_ubatch, sequences), "n_batch": max(n_batch, sequences)}


def window(model, seed):
    return {"swa_full": True} if seed == 0 else small_window_cache(model)


def text(random, room):
    return random.choices(range(256), k=min(room, random.choice([1, 1, 5, 40, 150, 300, 450])))


def cut(random, tokens):
    """Where to cut: within a window of the end, within a small cache of it, or anywhere."""
    return max(len(tokens) - random.randrange(random.choice([12, 250, len(tokens) + 1])), 0)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCE)


@seeds(4)
@pytest.mark.parametrize("unified", [True, False], ids=["unified", "split"])
def test_context(model, expected, unified, seed):
    random = Random(f"context {unified} {seed}")
    layout = {"kv_unified": unified, **window(model, seed), **batch_sizes(random)}
    layout["max_checkpoint_bytes"] = [2**30, 2**30, 60_000, 0][seed]
    ctx = Context(model, 1024 if unified else 2304, SEQUENCES, 1, **layout)
    held, states, compared = [[] for _ in range(SEQUENCES)], [ctx.memory.save()], 0
    for _ in range(60):
        seq, other = random.sample(range(SEQUENCES), 2)
        match random.choice(["decode"] * 4 + ["truncate", "remove", "copy", "save", "restore"]):
            case "decode":
                chosen = random.sample(range(SEQUENCES), random.randint(1, SEQUENCES))
                runs = {each: text(random, LONGEST - len(held[each])) for each in chosen}
                runs = {each: run for each, run in runs.items() if run} or {seq: [1]}
                batch = Batch(SEQUENCES * LONGEST)
                ends = [batch.add(run, seq=each, logits="all") for each, run in runs.items()]
                with contextlib.suppress(ContextFullError):  # which must change nothing
                    ctx.decode(batch)
                    for end, (each, run) in zip(ends, runs.items(), strict=True):
                        held[each] = held[each] + run
                        rows = [ctx.logits(index) for index in range(end + 1 - len(run), end + 1)]
                        assert_close(rows, expected(held[each], len(run)))
                        compared += 1
            case "truncate":
                held[seq] = held[seq][: cut(random, held[seq])]
                ctx.memory.remove(seq, len(held[seq]))
            case "remove":
                start, stop = sorted([cut(random, held[seq]), cut(random, held[seq])])
                ctx.memory.remove(seq, start, stop)
                held[seq] = held[seq][:start] + held[seq][stop:]
            case "copy":
                held[seq] = held[other][: cut(random, held[other])]
                ctx.memory.copy(other, seq, len(held[seq]))
            case "save":
                states.append(State.from_bytes(ctx.memory.save(seq).to_bytes()))
            case "restore":
                state = random.choice(states[-3:])
                ctx.memory.restore(state, seq)
                held[seq] = state.tokens
        assert [ctx.memory.tokens(each) for each in range(SEQUENCES)] == held
    assert compared >= 5


def assert_answer(result, prompt, expected):
    rows = expected(prompt + result.tokens[:-1], len(result.tokens))
    logprobs = rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))
    for row, token in zip(logprobs, result.logprobs or (), strict=False):
        assert_close([value for _, value in token.top], row[[id_ for id_, _ in token.top]])
    assert_close(rows[np.arange(len(rows)), result.tokens], rows.max(axis=1))


def sampling(random):
    """Log-probabilities show more, but only without them do drafts and long steps come in."""
    return Sampling(temperature=0, ignore_eos=True, logprobs=random.choice([None, 50, 50]))


@seeds(8)
def test_session(model, expected, seed):
    random = Random(f"session {seed}")
    params = {**window(model, seed), "n_threads": 1, **batch_sizes(random)}
    speculate = seed % 2 == 1
    session = Session(model, 768, speculate=speculate, **params)
    tokens, states = [], [session.save()]
    for _ in range(80):
        match random.choice(["advance", *["set"] * 5, "truncate", "save", "restore", "complete"]):
            case "advance":
                more = text(random, max(LONGEST - len(tokens), 0))
                session.advance(more)
                tokens = tokens + more
            case "set":
                tokens = tokens[: min(cut(random, tokens), LONGEST - 1)]
                tokens += text(random, LONGEST - len(tokens))
                kept = session.set_context(tokens)
                assert_close([session.logits()], expected(tokens))
                if random.random() < 0.5:  # a fault at the join is faint by the end of a long text
                    tokens = tokens[: kept + 2]
                    session.truncate(len(tokens))
                    assert_close([session.logits()], expected(tokens))
            case "truncate":
                tokens = tokens[: cut(random, tokens)]
                session.truncate(len(tokens))
            case "save":
                states.append(State.from_bytes(session.save().to_bytes()))
            case "restore":
                state = random.choice(states[-3:])
                session.restore(state)
                tokens = state.tokens
            case "complete" if 0 < len(tokens) <= LONGEST:
                result = session.complete(random.randint(1, 20), sampling(random)).result()
                assert_answer(result, tokens, expected)
                tokens = tokens + result.tokens
        assert session.tokens == tokens


@seeds(4)
def test_engine(model, expected, seed):
    random = Random(f"engine {seed}")
    params = {"n_threads": 1, "max_parked_bytes": random.choice([0, 300_000, None])}
    params |= batch_sizes(random, sequences=8)  # twice as many as may run
    speculate = seed % 2 == 1
    histories = [random.choices(range(256), k=200)] * 8
    store = MemoryStore(2**26)
    with Engine(model, 1024, 4, store, speculate=speculate, **params) as engine:
        for _ in range(5):
            prompts = [each[: min(cut(random, each), LONGEST - 1)] for each in histories]
            prompts = [each + text(random, LONGEST - len(each)) for each in prompts]
            completions = [
                engine.submit(prompt, random.choice([2, 12, 90]), sampling(random), (), str(user))
                for user, prompt in enumerate(prompts)
            ]
            for user, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
                result = completion.result(PATIENCE)
                assert_answer(result, prompt, expected)
                histories[user] = prompt + result.tokens
        assert engine.stats().failed == 0


def engine_warnings(model, caplog):
    """An older llama.cpp also saves cells that have left a window, which then may not fit."""
    found = [each.message for each in caplog.records if each.name == "pyllama.engine"]
    is_excused = model.sliding_window and not hasattr(lib, "llama_process")
    return [each for each in found if not (is_excused and "available cells" in each)]


@seeds(6)
def test_prefix_cache(model, expected, seed, monkeypatch, caplog):
    """Chats branch off each other, leave the context, and move between engines that restart."""
    random = Random(f"prefix cache {seed}")
    monkeypatch.setattr(cache, "PAGE_TOKENS", [512, 50, 7][seed % 3])
    store = MemoryStore([2**26, 2**20][seed // 2 % 2]) if seed != 1 else None

    def start():
        params = {"max_parked_bytes": random.choice([300_000, None]), "n_threads": 1}
        n_ctx = random.choice([768, 1024, None])
        return Engine(model, n_ctx, 4, store, **params, **batch_sizes(random, sequences=8))

    engines, histories, spared = [start(), start()], [random.choices(range(256), k=200)], 0
    for _ in range(8):
        started = []
        for _ in range(5):
            history = random.choice(histories[-8:])
            prompt = history[: min(random.choice([len(history), cut(random, history)]), 600)]
            prompt += text(random, 650 - len(prompt))
            count, salt = random.choice([2, 12, 90]), random.choice([None, None, None, "a"])
            engine = random.choice(engines)
            started.append(
                (prompt, engine.submit(prompt, count, sampling(random), cache_salt=salt))
            )
        for prompt, completion in started:
            assert_answer(result := completion.result(PATIENCE), prompt, expected)
            histories.append(prompt + result.tokens)
            spared += result.cached_tokens
        if random.random() < 0.4:
            engines.pop(0).close()
            engines.append(start())
    for engine in engines:
        engine.close()
    assert spared > 1000
    assert engine_warnings(model, caplog) == []


@pytest.fixture(scope="module", params=VISION_KINDS)
def vision(request, vision_paths):
    text_model, projector = vision_paths[request.param]
    with Oracle(text_model, projector) as oracle:
        yield Model(text_model, mmproj=projector), oracle


def mixed(random, parts):
    """The start of these parts, and then more text and pictures, some of which have been seen."""
    parts = parts[: random.randint(0, min(len(parts), 5))]
    for _ in range(random.randint(0, 2)):
        seed = random.randrange(4)
        parts += [random.choices(range(256), k=random.choice([1, 9, 60]))]
        parts += [picture(seed, *[(32, 24), (16, 40)][seed % 2])]
    return [*parts, random.choices(range(256), k=random.choice([1, 9]))]


def assert_sees(result, parts, oracle):
    for index in {0, len(result.tokens) - 1}:
        row = oracle.logits([*parts, result.tokens[:index]])
        row -= np.log(np.exp(row).sum())
        ids, values = zip(*result.logprobs[index].top, strict=True)
        assert_close(values, row[list(ids)])


def with_images(parts):
    return [Image(part) if isinstance(part, np.ndarray) else part for part in parts]


SEEING = Sampling(temperature=0, ignore_eos=True, logprobs=50)


@seeds(4)
def test_session_with_pictures(vision, seed):
    (model, oracle), random = vision, Random(f"pictures {seed}")
    params = {**window(model, seed), "n_ubatch": random.choice([9, 32, 256]), "n_threads": 1}
    session, parts = Session(model, 1024, **params), []
    states = [(session.save().to_bytes(), parts)]
    for _ in range(25):
        if random.random() < 0.3:
            saved, parts = random.choice(states)
            session.restore(State.from_bytes(saved))
        parts = mixed(random, parts)
        session.set_context(with_images(parts))
        result = session.complete(random.choice([1, 20]), SEEING).result()
        assert_sees(result, parts, oracle)
        parts = [*parts, result.tokens]
        states.append((session.save().to_bytes(), parts))


@seeds(4)
def test_engine_with_pictures(vision, seed, monkeypatch, caplog):
    (model, oracle), random = vision, Random(f"engine pictures {seed}")
    monkeypatch.setattr(cache, "PAGE_TOKENS", [20, 512][seed // 2])
    params = {"n_ubatch": random.choice([9, 32, 256]), "max_parked_bytes": seed % 2 * 2**30}
    histories, store = [[]] * 6, MemoryStore(2**26)
    for _ in range(2):  # the second engine has only the store
        with Engine(model, 900, 4, store, n_threads=1, **params) as engine:
            for turn in range(3):
                if turn or not any(histories):
                    histories = [mixed(random, each) for each in histories]
                completions = [
                    engine.submit(with_images(parts), random.choice([2, 150]), SEEING)
                    for parts in histories
                ]
                for parts, completion in zip(histories, completions, strict=True):
                    assert_sees(completion.result(PATIENCE), parts, oracle)
        assert engine.stats().failed == 0
    assert engine.stats().store_hits > 0
    assert engine_warnings(model, caplog) == []
