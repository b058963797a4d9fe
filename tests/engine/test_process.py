"""Sessions and engines at exit and across fork()."""

import re
import subprocess
import sys

import pytest

from tests.core.support import run_python

PRELUDE = """
import atexit, os, sys, pyllama
model = pyllama.Model(sys.argv[1])
engine, session = pyllama.Engine(model, n_threads=2), pyllama.Session(model, n_threads=2)
session.advance([1])
"""
LEFT_RUNNING = """
completions = [engine.submit([token]) for token in range(50)] + [session.complete()]
next(completions[0].stream_tokens())
"""
USED_AT_EXIT = """
atexit.register(engine.close)
atexit.register(session.close)
atexit.register(lambda: engine.submit([1], 5).result())
running = engine.submit([2]), session.complete()
"""
CLOSED_BY_A_FINALIZER = """
class Application:
    def __del__(self, parts=(engine, session)):
        for part in parts:
            part.close()
application = Application()
running = engine.submit([2]), session.complete()
"""
INSIDE_LLGUIDANCE = """
import threading
schema = pyllama.Sampling(json_schema={"type": "string", "minLength": 3000})
running = [engine.submit([token], None, schema) for token in range(8)]
compiling = threading.Event()
def compile_for_ever():
    while True:
        pyllama.Sampler(model, schema).clone().allowed()
        compiling.set()
threading.Thread(target=compile_for_ever, daemon=True).start()
compiling.wait(), next(running[0].stream_tokens())
"""
FORKED = """
import threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)
go = threading.Event()
held = engine.submit([1], 1, pyllama.Sampling(custom=lambda *_: go.wait() and None))
if not (child := os.fork()):
    for call in (lambda: engine.submit([1]), lambda: session.tokens, held.result, engine.stats):
        try:
            call()
        except pyllama.ForkError:
            continue
        os._exit(1)
    engine.close(), session.close()
    os._exit(len(pyllama.Engine(model, n_threads=2).submit([1], 3).result().tokens) - 3)
go.set()
assert os.waitpid(child, 0)[1] == 0 and held.result().tokens
"""


@pytest.mark.parametrize(
    "script",
    [LEFT_RUNNING, USED_AT_EXIT, CLOSED_BY_A_FINALIZER, INSIDE_LLGUIDANCE, FORKED],
    ids=["left running", "used at exit", "closed by a finalizer", "inside llguidance", "forked"],
)
def test_the_process_ends_quietly(tiny_paths, script):
    command = [sys.executable, "-c", PRELUDE + script, tiny_paths["plain"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("callback", ["custom", "drafter", "store"])
def test_exit_lets_a_callback_finish(tiny_paths, callback):
    """Cut off inside a Rust or C++ extension, it would crash the process."""
    script = """
        import os, sys, threading, types, pyllama
        from pyllama._support import exit as _exit
        entered = threading.Event()

        def linger(*args):
            if not entered.is_set():
                entered.set()
                while not _exit._exiting_thread:
                    os.sched_yield()
                for _ in range(10_000):  # each lets the GIL go, as an extension would
                    os.sched_yield()
                os.write(1, b"finished")

        store = types.SimpleNamespace(get=linger, put=linger, delete=linger)
        params = {"drafter": {"speculate": lambda *_: linger() or []}, "store": {"store": store}}
        engine = pyllama.Engine(pyllama.Model(sys.argv[1]), **params.get(sys.argv[2], {}))
        sampling = pyllama.Sampling(custom=linger) if sys.argv[2] == "custom" else None
        name = "ada" if sys.argv[2] == "store" else None
        completion = engine.submit([1, 2], 9, sampling, conversation=name)
        entered.wait()
    """
    assert run_python(script, tiny_paths["plain"], callback) == (0, "finished", "")


def test_what_threads_still_hold_is_freed_at_exit(tiny_paths):
    script = PRELUDE + LEFT_RUNNING + "pyllama.raw.lib.llama_log_set(*[pyllama.raw.ffi.NULL] * 2)"
    status, _, log = run_python(script, tiny_paths["plain"])
    # Each context writes a line for each back end, and only the CPU's buffer is not empty.
    assert (status, len(re.findall(r"~llama_context.* is +[1-9]", log))) == (0, 2)
