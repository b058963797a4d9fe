"""One `pyllama.llama_cpp.Llama`, which all threads call with no lock, and some close or drop."""

import contextlib
import itertools
from collections.abc import Iterator
from random import Random

import numpy as np

from pyllama import ClosedError
from pyllama.llama_cpp import Llama
from pyllama.selftest.base import OnTinyModel, some_tokens
from pyllama.selftest.oracle import check_greedy, check_logits, expect
from pyllama.testing import operation


class Llamas(OnTinyModel):
    def __init__(self) -> None:
        super().__init__()
        self._llama = Llama(self._path, n_threads=1)

    @contextlib.contextmanager
    def _open_llama(self) -> Iterator[Llama]:
        llama = self._llama
        try:
            yield llama
        except ClosedError:
            expect(llama is self._llama, False, "after a ClosedError, that the Llama is current")

    @operation(weight=1)
    def llama_completes(self, random: Random) -> None:
        prompt, streams = some_tokens(random, 6), random.random() < 0.5
        with self._open_llama() as llama:
            answer = llama(prompt, max_tokens=random.randint(1, 6), temperature=0, stream=streams)
            if streams and random.random() < 0.5:
                next(answer)  # and the rest is abandoned
                return
            list(answer)
            held = list(llama.eval_tokens)
            expect(held[: len(prompt)], prompt, "the start of this thread's tokens")
            check_greedy(prompt, held[len(prompt) :])

    @operation(weight=1)
    def llama_by_hand(self, random: Random) -> None:
        start, more = some_tokens(random, 6), some_tokens(random, 3)
        with self._open_llama() as llama:
            llama.reset()
            llama.eval(start)
            state = llama.save_state()
            generated = list(itertools.islice(llama.generate(more, temp=0, reset=False), 2))
            check_greedy(start + more, generated)
            llama.load_state(state)
            llama.eval(more)
            logits = llama.scores[-1] if random.random() < 0.3 else np.array(llama.eval_logits[-1])
            check_logits(logits, start + more)

    @operation(weight=0.3)
    def replace_llama(self, random: Random) -> None:
        new = Llama(self._path, n_threads=1, logits_all=random.random() < 0.3)
        old, self._llama = self._llama, new
        if random.random() < 0.5:  # Otherwise it is only dropped.
            old.close()
