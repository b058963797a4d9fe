import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama import Context, Embedder
from pyllama.embedder.runner import Runner
from tests.generating import PATIENCE


class Stepper:
    """Holds each batch until it is let go. A call is named by the letter that its texts repeat."""

    def __init__(self, monkeypatch):
        self.pool, self.aborts = ThreadPoolExecutor(64), []
        self.submitted, self._started = queue.Queue(), queue.Queue()
        self._go = threading.Semaphore(0)
        embed, submit = Context.embed, Runner.submit

        def held(context, texts, normalize, abort):
            self.aborts.append(abort)
            self._started.put("".join(dict.fromkeys(chr(text[0]) for text in texts)))
            assert self._go.acquire(timeout=PATIENCE)
            return embed(context, texts, normalize, abort)

        monkeypatch.setattr(Context, "embed", held)
        monkeypatch.setattr(Runner, "submit", lambda *args: self.submitted.put(submit(*args)))

    def call(self, embedder, letter, count=1, **options):
        """A future of `embed` on another thread, whose job is in the queue by now."""
        future = self.pool.submit(embedder.embed, [[ord(letter)] * 3] * count, **options)
        self.submitted.get(timeout=PATIENCE)
        return future

    def running(self):
        """The calls that have texts in the batch that has just started."""
        return self._started.get(timeout=PATIENCE)

    def step(self, count=1):
        """Let that many batches end, and give those that start in their place."""
        self._go.release(count)
        return " ".join(self.running() for _ in range(count))

    def finish(self):
        self._go.release(10**4)


@pytest.fixture
def batches(monkeypatch):
    stepper = Stepper(monkeypatch)
    yield stepper
    stepper.finish()
    stepper.pool.shutdown()


@pytest.fixture
def embedder(tiny_of):
    """It has room for four texts in a batch."""
    with Embedder(tiny_of("encoder"), n_threads=1, n_seq_max=4) as embedder:
        yield embedder
