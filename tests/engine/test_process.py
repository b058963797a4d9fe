"""Sessions and engines at exit and across fork()."""

import subprocess
import sys

import pytest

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
    [LEFT_RUNNING, USED_AT_EXIT, CLOSED_BY_A_FINALIZER, FORKED],
    ids=["left running", "used at exit", "closed by a finalizer", "forked"],
)
def test_the_process_ends_quietly(tiny_paths, script):
    command = [sys.executable, "-c", PRELUDE + script, tiny_paths["plain"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
