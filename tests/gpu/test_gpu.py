"""What differs on a GPU. The same build, with all work kept on the CPU, gives the answers."""

import logging
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllama import Abort, AbortedError, Batch, Context, Engine, Session, State
from pyllama.raw import lib
from pyllama.stores import MemoryStore
from tests.generating import PATIENCE, SamplingPause, random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]  # shaders compile on first use

ON_CPU = {"op_offload": False, "offload_kqv": False}
TOLERANCE = 0.1  # a GPU may multiply in half precision
PROMPT = random_tokens(0, 40)


@pytest.fixture(scope="module", autouse=True)
def has_gpu():
    assert lib.llama_supports_gpu_offload(), "this llama.cpp finds no GPU"


@pytest.fixture(scope="module")
def cpu(tiny_of):
    return tiny_of(n_gpu_layers=0)


@pytest.fixture(scope="module")
def gpu(tiny_of):
    return tiny_of(n_gpu_layers=-1)


def all_logits(model, tokens, **params):
    with Context(model, n_ctx=256, **params) as ctx:
        batch = Batch(len(tokens))
        batch.add(tokens, logits="all")
        ctx.decode(batch)
        return np.array([ctx.logits(index) for index in range(len(tokens))])


def assert_greedy(cpu, prompt, tokens, count):
    assert len(tokens) == count
    rows = all_logits(cpu, [*prompt, *tokens], **ON_CPU)[len(prompt) - 1 : -1]
    assert (rows[range(count), tokens] > rows.max(axis=1) - TOLERANCE).all()


@pytest.mark.parametrize(("layers", "whole"), [(-1, True), (2, False)])
def test_full_and_partial_offload(tiny_of, cpu, caplog, layers, whole):
    with caplog.at_level(logging.INFO, "pyllama"):
        model = tiny_of(n_gpu_layers=layers)
    offloaded, total = map(int, re.search(r"offloaded (\d+)/(\d+) layers", caplog.text).groups())
    assert offloaded > 0 and (offloaded == total) == whole
    expected = all_logits(cpu, PROMPT, **ON_CPU)
    np.testing.assert_allclose(all_logits(model, PROMPT), expected, atol=TOLERANCE)


@pytest.mark.parametrize("kind", ["plain", "sliding", "recurrent", "hybrid"])
def test_a_session_that_is_edited(tiny_of, kind):
    with Session(tiny_of(kind, n_gpu_layers=-1), 256) as session:
        session.advance(PROMPT)
        session.complete(4).result()
        session.truncate(25)
        tokens = session.complete(6).result().tokens
    assert_greedy(tiny_of(kind, n_gpu_layers=0), PROMPT[:25], tokens, 6)


def test_an_engine_with_shared_prefixes(cpu, gpu):
    prompts = [PROMPT + random_tokens(user, 1 + user) for user in range(6)]
    with Engine(gpu, 1024, max_sequences=4) as engine:
        results = [each.result() for each in [engine.submit(prompt, 6) for prompt in prompts]]
    assert sum(result.cached_tokens for result in results) >= len(PROMPT)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(cpu, prompt, result.tokens, 6)


@pytest.mark.parametrize("order", [1, -1], ids=["to the GPU", "to the CPU"])
def test_a_state_moves_between_cpu_and_gpu(cpu, gpu, order):
    (first, its_params), (second, params) = [(cpu, ON_CPU), (gpu, {})][::order]
    with Session(first, 256, **its_params) as session:
        session.advance(PROMPT)
        data = session.save().to_bytes()
    with Session(second, 256, **params) as session:
        session.restore(State.from_bytes(data))
        assert_greedy(cpu, PROMPT, session.complete(6).result().tokens, 6)


def test_a_conversation_moves_from_the_gpu_through_a_store(cpu, gpu):
    store, history = MemoryStore(1 << 24), list(PROMPT)
    for model in (gpu, cpu):
        with Engine(model, 256, store=store, flash_attn=False) as engine:
            result = engine.submit(history, 4, conversation="a").result()
        assert_greedy(cpu, history, result.tokens, 4)
        history += result.tokens
    assert result.cached_tokens >= len(PROMPT)


@pytest.mark.parametrize("parallel", [False, True])
def test_contexts_on_two_threads(cpu, gpu, parallel):
    together = threading.Barrier(2, timeout=PATIENCE)

    def work(prompt):
        with Session(gpu, 256, parallel_gpu=parallel) as session:
            together.wait()
            session.advance(prompt)
            return session.complete(24).result().tokens

    prompts = [random_tokens(seed, 40) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        for prompt, tokens in zip(prompts, pool.map(work, prompts), strict=True):
            assert_greedy(cpu, prompt, tokens, 24)


def test_cancelling_leaves_the_engine_right(cpu, gpu):
    pause = SamplingPause(at=3)
    with Engine(gpu, 512) as engine:
        cancelled, other = engine.submit(PROMPT, None, pause.sampling), engine.submit(PROMPT[:9], 8)
        pause.wait()
        cancelled.cancel()
        pause.open()
        assert cancelled.result().finish_reason == "cancelled"
        assert_greedy(cpu, PROMPT[:9], other.result().tokens, 8)


def test_an_aborted_decode_adds_nothing(cpu, gpu):
    ctx, batch, abort = Context(gpu, n_ctx=256), Batch(len(PROMPT)), Abort()
    batch.add(PROMPT)
    abort.set()
    with pytest.raises(AbortedError):
        ctx.decode(batch, abort)
    assert ctx.memory.length(0) == 0
    ctx.decode(batch)
    np.testing.assert_allclose(ctx.logits(), all_logits(cpu, PROMPT, **ON_CPU)[-1], atol=TOLERANCE)


START = """
import os, sys, pyllama
model = pyllama.Model(sys.argv[1], n_gpu_layers=-1)
engine = pyllama.Engine(model, 2048)
first = engine.submit("Hello", 4).result().tokens
"""
FORK = """
if not (child := os.fork()):
    for attempt in (
        lambda: pyllama.Context(model),
        lambda: engine.submit("Hello", 1),
        lambda: pyllama.Session(pyllama.Model(sys.argv[1])).advance("Hello"),
    ):
        try:
            attempt()
        except pyllama.ForkError:
            print("refused", flush=True)
    sys.exit()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(engine.submit("Hello", 4).result().tokens == first)
"""
EXIT = """
streams = [engine.submit(f"User {user}") for user in range(3)]
print(bool(next(iter(streams[0].stream_tokens()))))
"""


@pytest.mark.parametrize(
    ("script", "printed"),
    [(FORK, "refused refused refused 0 True"), (EXIT, "True")],
    ids=["fork", "exit while generating"],
)
def test_a_process(tiny_paths, script, printed):
    command = [sys.executable, "-c", START + script, tiny_paths["plain"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, printed.split()), done.stderr


@pytest.mark.parametrize("layers", [-1, 2])
def test_the_cache_grows_and_keeps_its_cells(tiny_of, cpu, layers, monkeypatch):
    # A software device is slow over a thousand tokens.
    monkeypatch.setattr("pyllama.core.context.capacity.FIRST_CELLS", 256)
    monkeypatch.setattr("pyllama.core.context.capacity.FIRST_BYTES", 0)
    with Engine(tiny_of(n_gpu_layers=layers), n_ubatch=256) as engine:
        engine.submit(PROMPT, 1).result()
        before = engine.stats().cells
        engine.submit(random_tokens(1, before - 20), 1).result()
        result = engine.submit([*PROMPT, 1], 8).result()
        assert engine.stats().cells > before and result.cached_tokens == len(PROMPT)
    assert_greedy(cpu, [*PROMPT, 1], result.tokens, 8)
