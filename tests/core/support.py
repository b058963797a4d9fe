"""Driving a context, and judging it against a fresh one."""

import contextlib
import itertools
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pyllama import Batch, Context
from pyllama.raw import ffi, lib

# On the tiny models, equivalent runs differ by under 0.005, and a wrong cache by over 0.1.
TOLERANCE = 0.02
BOS, EOS, START, END = range(281, 285)
N_VOCAB = 288


def noise(count, seed=0):
    return np.random.RandomState(seed).randint(0, 256, count).tolist()


def context(model, n_ctx=256, n_seq_max=1, n_threads=1, **params):
    return Context(model, n_ctx, n_seq_max, n_threads, **params)


def window_only(model):
    """The setting that keeps only the sliding window, for a model that has one."""
    return {"swa_full": False} if model.sliding_window else {}


def batch_of(tokens, **where):
    batch = Batch(len(tokens))
    batch.add(tokens, **where)
    return batch


def feed(ctx, tokens, abort=None, **where):
    ctx.decode(batch_of(tokens, **where), abort)
    return ctx.logits()


def holding(model, tokens, **params):
    ctx = context(model, **params)
    feed(ctx, tokens)
    return ctx


def fresh(model, tokens, **params):
    return feed(context(model, len(tokens), **params), tokens)


def gap(first, second):
    return np.abs(first - second).max()


def assert_close(first, second):
    assert gap(first, second) < TOLERANCE


def assert_continues(ctx, tokens, seq=0, **params):
    """The sequence holds `tokens`, and answers one more as a fresh context would."""
    assert ctx.memory.tokens(seq) == tokens
    assert_close(feed(ctx, [7], seq=seq), fresh(ctx.model, [*tokens, 7], **params))


def on_thread(function, stack_size=0):
    before = threading.stack_size(stack_size)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    finally:
        threading.stack_size(before)


def abort_at_check(ctx, number):
    """Have llama.cpp stop at one exact point in its graphs. Keep the result alive."""
    checks = itertools.count(1)
    callback = ffi.callback("ggml_abort_callback", lambda _: next(checks) == number)
    with ctx.pointer() as raw:
        lib.llama_set_abort_callback(raw, callback, ffi.NULL)
    return callback


@contextlib.contextmanager
def signal_during_work(handler=signal.default_int_handler):
    """Deliver a signal once the block has used some CPU time, however loaded the machine is."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def run_python(code, *arguments):
    """The status, output and error output of a child interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr
