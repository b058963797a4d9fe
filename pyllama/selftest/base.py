"""What the workloads share: a model that is closed and replaced while they use it."""

import contextlib
import gc
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import TypeVar

from pyllama import ClosedError, Model
from pyllama.selftest.oracle import expect
from pyllama.testing import operation, write_tiny_model

Made = TypeVar("Made")
Speculate = Callable[[Model], bool | Model]
# The values to try for `speculate=`: off, by lookup, and with the model as its own draft model.
SPECULATION: list[Speculate] = [lambda _: False, lambda _: True, lambda model: model]


def some_tokens(random: Random, max_tokens: int) -> list[int]:
    # With only two different tokens, prefixes recur and the oracle has most answers in its cache.
    return random.choices(b"ab", k=random.randint(1, max_tokens))


def some_chat(random: Random) -> list[dict[str, str]]:
    return [{"role": "user", "content": random.choice(["a", "b", "ab"])}]


def refused(call: Callable[[], object], what: str, *errors: type[Exception]) -> None:
    """Assert that `call` raises one of `errors`. `what` describes the call in the failure."""
    with contextlib.suppress(*errors):
        call()
        raise AssertionError(f"{what} did not raise {' or '.join(e.__name__ for e in errors)}")


class _FailOnWarning(logging.Handler):
    """An engine survives a fault of its own by logging it. Here that must not go unseen."""

    def emit(self, record: logging.LogRecord) -> None:
        # On a busy machine, even a store in memory can be late.
        if record.getMessage().startswith(("the store is slow", "the store is behind")):
            return
        error = record.exc_info[1] if record.exc_info else None
        fault = AssertionError(f"{record.name} logged: {record.getMessage()}")
        fault.__cause__ = error
        sys.excepthook(AssertionError, fault, None)


class OnTinyModel:
    def __init__(self) -> None:
        logging.getLogger("pyllama.engine").addHandler(_FailOnWarning(logging.WARNING))
        self._path = write_tiny_model(Path(tempfile.mkdtemp(), "tiny.gguf"))
        self._model = Model(self._path)

    def _with_model(self, use: Callable[[Model], Made]) -> Made:
        """Call `use` with the current model, and again if another thread closes that meanwhile."""
        while True:
            model = self._model
            try:
                return use(model)
            except ClosedError:
                expect(model.closed, True, "after a ClosedError, model.closed")

    @operation(weight=0.3)
    def close_model(self, random: Random) -> None:
        old, self._model = self._model, Model(self._path)
        old.close()
        refused(lambda: old.n_vocab, "a closed model", ClosedError)

    @operation(weight=5)
    def tokenize(self, random: Random) -> None:
        text = "".join(random.choices("the and é€\n", k=random.randint(0, 20)))
        back = self._with_model(lambda model: model.detokenize(model.tokenize(text)))
        expect(back, text, "the text after a round trip")

    @operation(weight=1)
    def collect(self, random: Random) -> None:
        gc.collect(random.randrange(3))
