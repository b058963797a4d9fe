"""An engine with too little room, so that requests wait, share prefixes and are parked."""

from random import Random

import numpy as np
from numpy.typing import NDArray

from pyllama import ClosedError, ContextFullError, ControlVector, Engine, OverloadedError, Sampling
from pyllama.selftest.base import SPECULATION, refused, some_chat, some_tokens
from pyllama.selftest.completions import Completions, Pending
from pyllama.selftest.oracle import DIRECTIONS, Floats, check_logits, expect
from pyllama.stores import MemoryStore
from pyllama.testing import operation

_PREFIXES = [b"", b"abcabcabcabc", b"abcabcabcddd"]
_LONG_PREFIX = b"abcd" * 10  # long enough to be parked when it leaves the context


def _check_scores(input_ids: NDArray[np.intc], scores: Floats) -> Floats:
    """A logits processor that changes nothing. If it raises, its request fails."""
    check_logits(scores, input_ids.tolist())
    return scores


class Serving(Completions):
    def __init__(self) -> None:
        super().__init__()
        self._store = MemoryStore(2**20)
        self._engine = self._new_engine(Random(0))

    def _new_engine(self, random: Random) -> Engine:
        n_ctx, n_seq_max = random.choice([24, 48, 200]), random.randint(1, 4)
        speculate = random.choice(SPECULATION)
        return self._with_model(
            lambda model: Engine(
                model, n_ctx, n_seq_max, self._store, 6, 1, speculate=speculate(model)
            )
        )

    @operation(weight=3)
    def submit(self, random: Random) -> None:
        engine = self._engine
        for _ in range(random.choice([1, 1, 5])):
            prompt = [*random.choice(_PREFIXES), *some_tokens(random, 6)]
            if engine.n_ctx > 2 * len(_LONG_PREFIX) and random.random() < 0.5:
                prompt[:0] = _LONG_PREFIX
            max_tokens = random.randrange(10)
            name, salt = random.choices([None, "a", "b"], k=2)
            steering = random.choice([0, 0, 0, 1, -0.5])
            processors = [_check_scores] if not steering and random.random() < 0.3 else []
            try:
                # The vector is closed at once, and the request must keep it.
                with engine.model as model, ControlVector(model, DIRECTIONS) as vector:
                    completion = engine.submit(
                        prompt,
                        max_tokens,
                        Sampling(0, logits_processors=processors),
                        conversation=name,
                        adapters={vector: steering},
                        cache_salt=salt,
                    )
            except ClosedError:
                expect(engine.closed, True, "after a ClosedError, engine.closed")
            except OverloadedError:
                pass
            else:
                pending = Pending(completion, engine, max_tokens, lambda _, p=prompt: p)  # type: ignore[misc]
                pending.steering = steering
                self._pending.append(pending)
        expect(engine.stats().failed, 0, "the number of failed requests")

    @operation(weight=1)
    def chat(self, random: Random) -> None:
        engine, messages, max_tokens = self._engine, some_chat(random), random.randrange(10)
        prompt = self._with_model(lambda model: model.chat_prompt(messages))
        try:
            completion = engine.chat(
                messages, max_tokens=max_tokens, drop_oldest=random.random() < 0.5
            )
        except ClosedError:
            expect(engine.closed, True, "after a ClosedError, engine.closed")
        except ContextFullError:
            expect(len(prompt) >= engine.n_ctx, True, "that a refused chat is too long")
        except OverloadedError:
            pass
        else:
            self._pending.append(
                Pending(completion, engine, max_tokens, lambda _: prompt, is_chat=True)
            )

    @operation(weight=0.2)
    def close_engine(self, random: Random) -> None:
        old, self._engine = self._engine, self._new_engine(random)
        if random.random() < 0.7:  # Otherwise it is only dropped, perhaps with requests running.
            old.close()
            refused(lambda: old.submit([1]), "a closed engine", ClosedError)
            stats = old.stats()
            expect(stats.running + stats.queued + stats.parked, 0, "what a closed engine holds")
