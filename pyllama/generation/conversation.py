"""One sequence of tokens over one context: what a `Session` guards with its lock."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pyllama._checks import Prompt, integer
from pyllama.core.abort import Abort
from pyllama.core.adapter import Adapter
from pyllama.core.batch import Batch
from pyllama.core.context import Context
from pyllama.core.model import Model
from pyllama.core.state import State
from pyllama.core.step import Drawn
from pyllama.errors import ContextFullError
from pyllama.generation.generation import Generation
from pyllama.generation.prefix import common_prefix
from pyllama.generation.speculation import MAX_DRAFT
from pyllama.ownership import ThreadBound


class _Now(NamedTuple):
    tokens: list[int]
    logits: npt.NDArray[np.float32] | None = None  # after the last token, if known


class Conversation(ThreadBound):
    """The tokens are the truth, and they change by one assignment, which nothing can interrupt.

    Whatever needs the context first compares it with them and brings it up to date. So it does not
    matter where a failure, a Ctrl-C or an edit has left the context.
    """

    def __init__(self, model: Model, n_ctx: int | None, params: Mapping[str, Any]) -> None:
        super().__init__()
        self._context = self.adopt(Context(model, n_ctx, **params))
        if not self._context.can_generate:
            self._context.close()
            raise ValueError("a Session needs a model that generates text, and embeddings=False")
        self.model = self._context.model
        self.n_ctx = min(n_ctx or self._context.max_length, self._context.max_length)
        self._now = _Now([])

    def close(self) -> None:
        super().close()
        self.model.close()

    def adapters(self) -> dict[Adapter, float]:
        return self._context.adapters

    def tokens(self) -> list[int]:
        return self._now.tokens.copy()

    def advance(self, prompt: Prompt, abort: Abort | None = None) -> None:
        tokens = self._now.tokens
        more = self.model.prompt_tokens(prompt, first=not tokens, limit=self.n_ctx)
        if len(tokens) + len(more) > self.n_ctx:
            raise ContextFullError(
                f"the session's {len(tokens)} tokens and {len(more)} more make "
                f"{len(tokens) + len(more)}, and n_ctx is {self.n_ctx}; "
                "truncate or remove some, or raise n_ctx"
            )
        if more:
            self._become(tokens + more, abort)

    def set_context(self, prompt: Prompt, abort: Abort | None = None) -> int:
        tokens = self.model.prompt_tokens(prompt, limit=self.n_ctx)
        kept = common_prefix(self._now.tokens, tokens)
        if tokens != self._now.tokens:
            self._become(tokens, abort)
        return kept

    def logits(self, abort: Abort | None = None) -> npt.NDArray[np.float32]:
        if self._now.logits is None:
            self._become(self._now.tokens, abort)
        if self._now.logits is None:
            raise ValueError("the session is empty, and has no logits; advance() it first")
        return self._now.logits.copy()

    def truncate(self, length: int) -> None:
        self.remove(integer("n", length, 0, len(self._now.tokens)), None)

    def remove(self, start: int, stop: int | None) -> None:
        tokens = self._now.tokens
        start = integer("start", start, 0, len(tokens))
        stop = len(tokens) if stop is None else integer("stop", stop, start, len(tokens))
        if start < stop:
            self._trim(tokens, len(tokens))
            self._now = _Now(tokens[:start] + tokens[stop:])
            self._context.memory.remove(0, start, stop, approximate=True)

    def memory_size(self) -> int:
        self._catch_up(None)
        return self._context.memory.size(0)

    def save(self, abort: Abort | None = None) -> State:
        self._catch_up(abort)
        return self._context.memory.save(0, self._now.logits)

    def restore(self, state: State, abort: Abort | None = None) -> None:
        if isinstance(state, State) and len(state.tokens) > self.n_ctx:
            raise ContextFullError(
                f"the state has {len(state.tokens)} tokens, and n_ctx is {self.n_ctx}; "
                "restore it into a larger session"
            )
        memory = self._context.memory
        memory.restore(state, 0)
        tokens = state.tokens
        if memory.cached(0) == len(tokens):
            self._now = _Now(tokens, state.logits)
        else:  # it was saved by another llama.cpp, or with another cache layout
            self._become(tokens, abort)

    def generate(self, generation: Generation, abort: Abort) -> None:
        """Run a completion that was made from the present tokens, until it ends or is aborted."""
        tokens, logits = generation.tokens, self._now.logits
        self._now = _Now(tokens)  # the very list that the generation appends to
        if logits is None:
            generation.cached = self._trim(tokens, len(tokens) - 1)
        else:
            generation.cached = len(tokens)
            generation.take(Drawn([generation.sampler.sample_logits(logits)]))
        held = self._trim(tokens, len(tokens) - 1)
        while not generation.ending:
            generation.stream.producer.wake()
            feed = generation.feed(0, held, self.n_ctx, MAX_DRAFT)
            generation.take(self._context.generate([feed], abort)[0])
            held = len(tokens) - 1

    def _trim(self, tokens: list[int], at_most: int) -> int:
        """Cut the context back to what it has cached of `tokens`, and say how much that is."""
        memory = self._context.memory
        memory.remove(0, min(common_prefix(memory.tokens(0), tokens), at_most))
        cached = memory.cached(0)
        memory.remove(0, cached)
        return cached

    def _become(self, tokens: list[int], abort: Abort | None) -> None:
        held = self._trim(tokens, max(len(tokens) - 1, 0))  # the last one is decoded for its logits
        logits = None
        if tokens:
            batch = Batch(len(tokens) - held)
            batch.add(tokens[held:])
            self._context.decode(batch, abort)
            logits = self._context.logits(-1)
        self._now = _Now(tokens, logits)

    def _catch_up(self, abort: Abort | None) -> None:
        tokens = self._now.tokens
        if self._trim(tokens, len(tokens)) < len(tokens):
            self._become(tokens, abort)
