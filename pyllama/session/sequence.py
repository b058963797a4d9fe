"""One sequence of tokens over one context: what a `Session` guards with its lock.

The session's tokens are the truth, and the context is only a cache of them. Say that the tokens
are [1, 2, 3], and a Ctrl-C stops `advance([4, 5])` just after its decode. The context then has five
tokens, but the assignment that ends `advance` never ran, so the session still has three. The next
call, `advance([6])`, begins with `_trim`, which cuts the context back to the [1, 2, 3] that the two
have in common. So no failure or edit ever needs to be undone.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pyllama._support.checks import Logits, Prompt, instance, integer
from pyllama._support.prefix import common_prefix
from pyllama.core.context.abort import Abort
from pyllama.core.context.batch import Batch
from pyllama.core.context.growing import GrowingContext
from pyllama.core.context.state import State
from pyllama.core.context.step import Drawn
from pyllama.core.media.chunks import chunk_around, chunks_in, refuse_cut
from pyllama.core.model.adapter import AnyAdapter
from pyllama.core.model.model import Model
from pyllama.core.params import with_checkpoints
from pyllama.core.sampling.logprobs import log_softmax
from pyllama.errors import ContextFullError
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest
from pyllama.generation.scoring import score_tokens
from pyllama.generation.speculation.speculator import Speculator
from pyllama.ownership import ThreadBound


class Current(NamedTuple):
    """A session's contents. They are one value, so that no Ctrl-C can part tokens and logits."""

    tokens: list[int]
    logits: npt.NDArray[np.float32] | None = None
    """The logits that follow the last token, if they have been computed."""


class Sequence(ThreadBound):
    """Implements `Session`'s methods, for whichever thread holds the session's lock."""

    def __init__(
        self, model: Model, n_ctx: int | None, params: Mapping[str, Any], speculator: Speculator
    ) -> None:
        super().__init__()
        self.__ownership__.name = "Session"  # for error messages, as users never see this class
        self._context = self.adopt(GrowingContext(model, n_ctx, 1, with_checkpoints(params)))
        try:
            if not self._can_generate(params):
                raise ValueError(
                    "a Session needs a model that generates text, and embeddings=False"
                )
            speculator.attach(self._context, 1, params)
        except BaseException:
            self._context.close()
            raise
        self.model = self._context.model
        self.capacity = self._context.capacity
        self.n_ctx = self.capacity.max_length
        self._current = Current([])

    def _can_generate(self, params: Mapping[str, Any]) -> bool:
        return self._context.can_generate

    def close(self) -> None:
        super().close()
        self.model.close()

    def adapters(self) -> dict[AnyAdapter, float]:
        return self._context.adapters

    def tokens(self) -> list[int]:
        return self._current.tokens.copy()

    def advance(self, prompt: Prompt, abort: Abort | None = None) -> None:
        tokens = self._current.tokens
        more = self.model.prompt_tokens(prompt, first=not tokens, limit=self.n_ctx)
        if len(tokens) + len(more) > self.n_ctx:
            problem = (
                f"the session's {len(tokens)} tokens and {len(more)} more make "
                f"{len(tokens) + len(more)}, and n_ctx is {self.n_ctx}"
            )
            error = ContextFullError(problem, ["truncate or remove some"], ["n_ctx"])
            raise self.capacity.explain(error)
        if more:
            self._set_tokens(tokens + more, abort)

    def set_context(self, prompt: Prompt, abort: Abort | None = None) -> int:
        tokens = self.model.prompt_tokens(prompt, limit=self.n_ctx)
        kept = common_prefix(self._current.tokens, tokens)
        if tokens != self._current.tokens:
            self._set_tokens(tokens, abort)
        return kept

    def assign(self, tokens: list[int]) -> None:
        """Replace the tokens, and leave decoding them to whatever next needs the context."""
        if tokens != self._current.tokens:
            self._current = Current(tokens)

    def logits(self, abort: Abort | None = None) -> npt.NDArray[np.float32]:
        if self._current.logits is None:
            self._set_tokens(self._current.tokens, abort)
        if self._current.logits is None:
            raise ValueError("the session is empty, and has no logits; advance() it first")
        return self._current.logits.copy()

    def truncate(self, length: int) -> None:
        self.remove(integer("n", length, 0, len(self._current.tokens)), None, approximate=False)

    def remove(self, start: int, stop: int | None, approximate: bool) -> None:
        tokens = self._current.tokens
        start = integer("start", start, 0, len(tokens))
        stop = len(tokens) if stop is None else integer("stop", stop, start, len(tokens))
        if start < stop:
            refuse_cut(tokens, start)
            refuse_cut(tokens, stop)
            self._trim(tokens, len(tokens))  # so that `start` and `stop` mean the same in both
            self._current = Current(tokens[:start] + tokens[stop:])
            self._context.memory.remove(0, start, stop, approximate=approximate)

    def memory_size(self) -> int:
        self._sync_cache(None)
        return self._context.memory.size(0)

    def save(self, abort: Abort | None = None) -> State:
        self._sync_cache(abort)
        return self._context.memory.save(0, self._current.logits)

    def restore(self, state: State, abort: Abort | None = None) -> None:
        tokens = instance("state", state, State).tokens
        if len(tokens) > self.n_ctx:
            raise ContextFullError(
                f"the state has {len(tokens)} tokens, and n_ctx is {self.n_ctx}",
                ["restore it into a larger session"],
            )
        self._context.reserve(len(tokens))
        memory = self._context.memory
        memory.restore(state, 0)
        if memory.cached(0) == len(tokens):
            self._current = Current(tokens, state.logits)
        else:  # it was saved by another llama.cpp, or with another cache layout
            self._set_tokens(tokens, abort)

    def score(self, continuations: Iterable[Prompt], abort: Abort | None = None) -> list[float]:
        tokens = self._current.tokens
        if not tokens:
            raise ValueError("the session is empty, so nothing can follow it; advance() it first")
        # A continuation's last token is scored without being decoded, so it needs no cell.
        checked = self._continuations(continuations, self.n_ctx - len(tokens) + 1, first=False)
        return self._score_each(tokens, log_softmax(self.logits(abort)), checked, abort)

    def _continuations(self, given: Iterable[Prompt], limit: int, first: bool) -> list[list[int]]:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise TypeError("score takes a list of continuations; put a single one in a list")
        try:
            checked = [self.model.prompt_tokens(each, first=first, limit=limit) for each in given]
        except ContextFullError as error:
            raise self.capacity.explain(error) from None
        if any(map(chunks_in, checked)):
            raise ValueError("a picture has no probability; advance() past it, and score the text")
        return checked

    def _score_each(
        self,
        prompt: list[int],
        next_logprobs: Logits,
        continuations: list[list[int]],
        abort: Abort | None,
    ) -> list[float]:
        """`next_logprobs` follow the prompt, and so score the first token of each continuation."""
        scores = []
        for each in continuations:
            logprobs = [float(next_logprobs[token]) for token in each[:1]]
            if len(each) > 1:
                self._context.reserve(len(prompt) + len(each) - 1)
                cached = self._trim(prompt, len(prompt))
                if cached < len(prompt):
                    # A recurrent model could not go back to the prompt's end. Asking for logits
                    # there takes a checkpoint near it, which the next continuation starts from.
                    self._decode(prompt[cached:], abort)
                rest = score_tokens(self._context, 0, each, 0, abort)
                logprobs += [token.logprob or 0 for token in rest]
            scores.append(math.fsum(logprobs))
        return scores

    def for_decoder(self, prepared: PreparedRequest) -> PreparedRequest:
        """The request with the prompt that the decoder continues, which differs only for T5."""
        return prepared

    def generate(self, generation: Generation, abort: Abort) -> None:
        """Run a completion that was made from the present tokens, until it ends or is aborted."""
        tokens, logits = generation.tokens, self._current.logits
        self._context.reserve(len(tokens))
        self._current = Current(tokens)  # the very list that the generation appends to
        if logits is None or generation.scorer.unscored:
            generation.cached_tokens = cached = self._trim(tokens, generation.reusable)
            if generation.scorer.unscored:
                generation.score(self._context, 0, cached, len(tokens), abort)
        else:  # the first token can be sampled with no decode
            generation.cached_tokens = len(tokens)
            generation.take(Drawn([generation.sampler.sample_logits(logits)]))
        self._run_steps(generation, abort)

    def _run_steps(self, generation: Generation, abort: Abort) -> None:
        tokens = generation.tokens
        cached = self._trim(tokens, len(tokens) - 1)
        while not generation.ended:
            generation.stream.producer.wake()
            try:
                self._context.reserve(len(tokens))
            except ContextFullError as error:
                return generation.run_out_of_room(error)
            # The last token that a step samples is not decoded, so it needs no cell.
            feed = generation.feed(0, cached, self._context.cells - len(tokens) + 1, streams=1)
            [drawn] = self._context.generate([feed], abort)
            cached = len(tokens) + len(drawn.tokens) - 1  # a step decodes all but its last token
            generation.take(drawn)

    def _trim(self, tokens: list[int], at_most: int) -> int:
        """Cut the context back to a cached prefix of `tokens[:at_most]`, and return its length."""
        memory = self._context.memory
        shared = min(common_prefix(memory.tokens(0), tokens), at_most)
        memory.remove(0, chunk_around(tokens, shared)[0])  # never inside a picture's chunk
        cached = memory.cached(0)  # a recurrent state or a sliding window may have lost more
        memory.remove(0, cached)
        return cached

    def _set_tokens(self, tokens: list[int], abort: Abort | None) -> None:
        """Decode what the context lacks of the tokens, and only then make them the session's."""
        self._context.reserve(len(tokens))
        cached = self._trim(tokens, max(len(tokens) - 1, 0))  # the last is decoded for its logits
        logits = None
        if tokens:
            self._decode(tokens[cached:], abort)
            logits = self._context.logits(-1)
        self._current = Current(tokens, logits)

    def _decode(self, tokens: list[int], abort: Abort | None) -> None:
        batch = Batch(len(tokens))
        batch.add(tokens)
        self._context.decode(batch, abort)

    def _sync_cache(self, abort: Abort | None) -> None:
        """Make the context hold exactly the session's tokens."""
        tokens = self._current.tokens
        if self._trim(tokens, len(tokens)) < len(tokens):
            self._set_tokens(tokens, abort)
