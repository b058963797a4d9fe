"""The tokens that `eval`, `sample`, `generate` and `scores` work on.

llama-cpp-python has one such sequence, in its context. Two threads that each called `reset`, `eval`
and `sample` on it would mix their texts. So here each thread has its own, which is only a list of
tokens. To get the logits after them, it sends the whole list to the engine, whose prefix cache
leaves just the new tokens to decode, in a batch with those of other threads.
"""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyllama import (
    Batch,
    Completion,
    Mutex,
    Sampler,
    Sampling,
    State,
    WrongThreadError,
    release_threads,
)
from pyllama.llama_cpp.runtime import Runtime, closed_error
from pyllama.llama_cpp.sampling import (
    Arguments,
    Ids,
    Scores,
    sampling_for,
)

MAX_AHEAD = 32
"""How many tokens a stream may run ahead of its reader, who may never come back for them."""
_MAX_LOGITS = 1 << 24  # in one decode, which is 64 MiB


def common_prefix(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length


def too_long(count: int, n_ctx: int) -> ValueError:
    """Programs look for these very words."""
    return ValueError(f"Requested tokens ({count}) exceed context window of {n_ctx}")


@dataclass(eq=False)
class LlamaState:
    """What `save_state` gives. It can be pickled."""

    input_ids: Ids
    n_tokens: int
    seed: int
    cache: State | None
    """It spares decoding the tokens again, and may cover only their start."""

    @property
    def llama_state_size(self) -> int:
        return self.cache.size if self.cache else 0


class TokenSequence:
    """One thread's tokens, and those of their logits that were asked for."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.is_started = False
        """Whether this thread has set its tokens. If not, it reads those that were set last."""
        self.known: list[int] = []
        """The tokens, and after them any that a lower `n_tokens` has cut off."""
        self.length = 0
        self._rows: Scores = np.empty((0, 0), np.single)
        self._n_rows = 0
        self.next: tuple[list[int], Scores] | None = None  # some tokens, and the logits after them

    @property
    def tokens(self) -> list[int]:
        return self.known[: self.length]

    def replace(self, tokens: list[int]) -> None:
        if self._n_rows:
            self._n_rows = common_prefix(self.known[: self._n_rows], tokens)
        self.known, self.length = tokens, len(tokens)

    def evaluate(self, more: Sequence[int]) -> None:
        """Append tokens, and decode them. If that fails, the sequence is as it was."""
        runtime, before = self._runtime, self.tokens
        tokens = before + runtime.model.prompt_tokens(list(more), first=False)
        if len(tokens) > runtime.n_ctx:
            raise too_long(len(tokens), runtime.n_ctx)
        try:
            self.replace(tokens)
            if tokens:
                self.next_logits()
        except BaseException:
            self.replace(before)
            raise

    def next_logits(self) -> Scores:
        """A copy of the logits after the last token."""
        if not (tokens := self.tokens):
            raise ValueError("there are no tokens to sample after; call eval() first")
        runtime = self._runtime
        # An engine takes no prompt that fills the context.
        if runtime.settings.logits_all or len(tokens) == runtime.n_ctx:
            row: Scores = self.scores()[-1]
            return row.copy()
        if self.next is None or self.next[0] != tokens:
            self.next = tokens, _logits_after(runtime, tokens)
        return self.next[1].copy()

    def scores(self) -> Scores:
        """The logits after each token, as a view. Only the missing rows are computed."""
        runtime, length = self._runtime, self.length
        if length > len(self._rows) or not self._rows.size:
            size = min(max(2 * length, 1), runtime.n_ctx), runtime.model.n_vocab
            rows = np.empty(size, np.single)
            if self._n_rows:
                rows[: self._n_rows] = self._rows[: self._n_rows]
            self._rows = rows
        if self._n_rows < length:
            _score(runtime, self.tokens, self._n_rows, self._rows)
            self._n_rows = length
        return self._rows[:length]


def _logits_after(runtime: Runtime, tokens: list[int]) -> Scores:
    kept = []

    def keep(input_ids: Ids, scores: Scores) -> Scores:
        kept.append(scores)
        return scores

    sampling = Sampling(temperature=0, logits_processors=[keep])
    if runtime.engine().submit(tokens, 1, sampling).result().finish_reason == "cancelled":
        raise closed_error()
    return kept[0]


def _score(runtime: Runtime, tokens: list[int], start: int, rows: Scores) -> None:
    """Fill in `rows[start : len(tokens)]`."""
    with runtime.context().lock() as context:
        held = common_prefix(context.memory.tokens(), tokens[:start])
        context.memory.remove(0, held)
        if held < start:
            batch = Batch(start - held)
            batch.add(tokens[held:start], logits="none")
            context.decode(batch)
        size = max(_MAX_LOGITS // rows.shape[1], 1)
        for first in range(start, len(tokens), size):
            batch = Batch(size)
            last = batch.add(tokens[first : first + size], logits="all")
            context.decode(batch)
            for index in range(last + 1):
                rows[first + index] = context.logits(index)
    release_threads()  # this thread's idle workers would slow the engine


class Sequences:
    """The sequences of one `Llama`'s threads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._threads = runtime, threading.local()
        self._latest: list[int] = []

    def current(self) -> TokenSequence:
        """The calling thread's sequence, to read."""
        if not hasattr(self._threads, "sequence"):
            self._threads.sequence = TokenSequence(self._runtime)
        sequence: TokenSequence = self._threads.sequence
        if not sequence.is_started:
            sequence.replace(self._latest)
        return sequence

    def start(self, tokens: list[int]) -> None:
        """Give the calling thread these tokens in place of its own."""
        sequence = self.current()
        sequence.replace(tokens)
        self._changed(sequence)

    def adopt_request(self, input_ids: Ids, scores: Scores) -> Scores:
        """A logits processor that gives the engine's thread a request's tokens as its sequence.

        A caller's own processors run next on that thread, and may read `llm.n_tokens` and the like.
        """
        sequence = self.current()
        sequence.replace(input_ids.tolist())
        sequence.next = sequence.tokens, scores.copy()
        sequence.is_started = True
        return scores

    def cut(self, length: int) -> None:
        sequence = self.current()
        if not 0 <= length <= len(sequence.known):
            raise ValueError(f"n_tokens must be from 0 to {len(sequence.known)}, not {length}")
        sequence.length = length
        self._changed(sequence)

    def save(self) -> LlamaState:
        runtime, tokens = self._runtime, self.current().tokens
        cache: State | None = None
        if tokens and runtime.settings.logits_all:  # `eval` has then used the context
            with runtime.context().lock() as context:
                cache = context.memory.save() if context.memory.tokens() == tokens else None
        if tokens and cache is None:
            cache = runtime.engine().save(tokens)
        return LlamaState(np.array(tokens, np.intc), len(tokens), runtime.seed, cache)

    def load(self, state: LlamaState) -> None:
        runtime = self._runtime
        if not isinstance(state, LlamaState):
            raise TypeError(f"state must come from save_state(), unlike {state!r:.80}")
        if state.n_tokens > runtime.n_ctx:
            raise too_long(state.n_tokens, runtime.n_ctx)
        cached = state.cache.tokens if state.cache else []  # unlike plain ids, they hold pictures
        if state.cache:
            runtime.engine().restore(state.cache)
        tokens = [*cached, *state.input_ids[len(cached) :].tolist()][: state.n_tokens]
        self.start(runtime.model.prompt_tokens(tokens))
        runtime.seed = state.seed

    def evaluate(self, tokens: Sequence[int]) -> None:
        sequence = self._to_continue()
        sequence.evaluate(tokens)
        self._changed(sequence)

    def sample(self, arguments: Arguments) -> int:
        sequence, index = self.current(), arguments["idx"]
        if index is None or index == sequence.length - 1:
            logits = sequence.next_logits()
        else:
            logits = sequence.scores()[index].copy()
        return _Chooser(self._runtime, arguments).choose(sequence.tokens, logits)

    def generate(
        self, tokens: Sequence[int], arguments: Arguments
    ) -> Generator[int, Sequence[int] | None, None]:
        """It has its own sequence, since its steps may be taken on different threads."""
        runtime, should_stop = self._runtime, arguments["stopping_criteria"]
        sequence, chooser = TokenSequence(runtime), _Chooser(runtime, arguments)
        sequence.replace([] if arguments["reset"] else self._to_continue().tokens)
        # A caller's own functions must run in step with its loop, and so must the scores.
        if not (should_stop or arguments["logits_processor"] or runtime.settings.logits_all):
            tokens = yield from self._generate_ahead(sequence, chooser, tokens)
        while True:
            sequence.evaluate(tokens)
            self.start(sequence.tokens)
            logits = sequence.next_logits()
            if should_stop and should_stop(np.array(sequence.tokens, np.intc), logits.copy()):
                return
            token = chooser.choose(sequence.tokens, logits)
            sent = yield token
            tokens = [token] if sent is None else [token, *sent]

    def _generate_ahead(
        self, sequence: TokenSequence, chooser: "_Chooser", tokens: Sequence[int]
    ) -> Generator[int, Sequence[int] | None, list[int]]:
        """Yield from one request, which is quicker than a request for each token.

        That lasts until the text ends or the caller sends tokens. Return those to evaluate next.
        """
        runtime = self._runtime
        text = sequence.tokens + runtime.model.prompt_tokens(list(tokens), first=False)
        if 0 < len(text) < runtime.n_ctx:
            engine, sampling = runtime.engine(), chooser.whole_sampling
            with engine.submit(text, None, sampling, max_ahead=MAX_AHEAD) as completion:
                for token in _with_end(completion):
                    self.start(text)
                    chooser.accept(token)
                    sent = yield token
                    text = [*text, token, *(() if sent is None else sent)]
                    if sent is not None:
                        break
        return text[sequence.length :]

    def _to_continue(self) -> TokenSequence:
        sequence = self.current()
        if sequence.length and not sequence.is_started:
            raise WrongThreadError(
                "the tokens so far are another thread's; call reset() to begin this thread's own, "
                "or load_state(save_state()) to go on from those"
            )
        return sequence

    def _changed(self, sequence: TokenSequence) -> None:
        sequence.is_started, self._latest = True, sequence.tokens


def _with_end(completion: Completion) -> Iterator[int]:
    yield from (token.id for token in completion.stream_tokens())
    if end := completion.result().end_token:
        yield end.id


def sequences_of(llama: Any) -> Sequences:
    sequences: Sequences = llama._sequences  # noqa: SLF001
    return sequences


class _Chooser:
    """Draws tokens from logits on whichever thread calls it."""

    def __init__(self, runtime: Runtime, arguments: Arguments) -> None:
        arguments = {**arguments, "temperature": arguments["temp"]}
        sampling = sampling_for(arguments, runtime.seed, runtime.penalty_window)
        self.whole_sampling = sampling
        """With this, an engine draws the same tokens."""
        self._processors = sampling.logits_processors
        self._sampler = Mutex(Sampler(runtime.model, replace(sampling, logits_processors=())))

    def accept(self, token: int) -> None:
        with self._sampler.lock() as sampler:
            sampler.accept(token)

    def choose(self, tokens: list[int], logits: Scores) -> int:
        for processor in self._processors:
            logits = np.asarray(processor(np.array(tokens, np.intc), logits), np.single)
        with self._sampler.lock() as sampler:
            return sampler.sample_logits(logits)
