"""The interpreter ends with status 0 and prints nothing, whatever is open or running."""

import textwrap

import pytest

from tests.core.support import run_python

START = """
import atexit, sys, threading
handlers = []
atexit.register(lambda: [handler() for handler in handlers])  # runs after pyllama's own
from pyllama import *
from tests.core.support import *

path = sys.argv[1]
model = Model(path)

def keep_doing(*jobs):
    def repeat(job, started):
        while True:
            job(started.set)

    for job in jobs:
        started = threading.Event()
        threading.Thread(target=repeat, args=(job, started), daemon=True).start()
        started.wait()

def decode(started):
    ctx, batch = context(model, 2**17, n_threads=2), batch_of(noise(100_000))
    started()
    ctx.decode(batch)

def sample(custom):
    Sampler(model, Sampling(custom=custom)).sample(holding(model, [1]))
"""

SCENARIOS = {
    "open objects": """
        ctx, sampler = holding(model, [1], n_threads=2), Sampler(model)
        cycle = [ctx, Mutex(context(model)), context(model).send()]
        cycle.append(cycle)
        ctx.pointer().__enter__()
    """,
    "decodes": "keep_doing(decode, decode)",
    "loads": """
        keep_doing(
            lambda started: Model(path, progress=lambda _: started()),
            lambda started: (started(), context(Model(path))),
            lambda started: (started(), model.tokenize("a" * 50_000)),
        )
    """,
    "callbacks": """
        from pyllama.raw import ffi, lib

        def raw_load(started):
            params = lib.llama_model_default_params()
            report = ffi.callback("llama_progress_callback", lambda *_: started() or True)
            params.progress_callback = report
            lib.llama_model_free(lib.llama_model_load_from_file(path.encode(), params))

        for_ever = threading.Event().wait
        keep_doing(
            raw_load,
            lambda started: Model(path, progress=lambda _: (started(), for_ever())),
            lambda started: sample(lambda *_: started()),
        )
    """,
    "a callback that Python ends": """
        import time

        def progress(started):
            started()
            while True:  # each turn asks for the GIL, which ends the thread once exit has begun
                time.sleep(0)

        keep_doing(lambda started: Model(path, progress=lambda _: progress(started)))
    """,
    "a late handler": """
        keep_doing(decode)
        asked, answered = threading.Event(), threading.Event()
        keep_doing(lambda started: (started(), asked.wait(), fresh(model, [1]), answered.set()))
        handlers += [lambda: fresh(Model(path), [1]), asked.set, answered.wait]
    """,
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_exit_with(tiny_paths, scenario):
    script = START + textwrap.dedent(SCENARIOS[scenario])
    assert run_python(script, tiny_paths["plain"]) == (0, "", "")
