"""An `Abort` that changes while a decode reads it. `make test-tsan` runs this too."""

import contextlib
import threading

from pyllama import Abort, AbortedError, Batch, Context
from pyllama.testing import Actor


def test_a_decode_is_whole_or_undone_whenever_another_thread_aborts(tiny_of):
    # No pause puts the two threads in order here. It would hide a race from ThreadSanitizer.
    ctx, abort, done = Context(tiny_of(), 512, n_threads=1), Abort(), threading.Event()
    batch = Batch(300)
    batch.add([1] * 300)

    def flicker():
        while not done.is_set():
            abort.set()
            abort.clear()

    with Actor() as other:
        flickering = other.start(flicker)
        try:
            for _ in range(20):
                expected = 0
                with contextlib.suppress(AbortedError):
                    ctx.decode(batch, abort)
                    expected = 300
                assert ctx.memory.length() == expected
                ctx.memory.clear()
        finally:
            done.set()
        flickering.result()
