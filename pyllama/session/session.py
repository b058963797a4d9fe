"""One conversation with a model."""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import numpy as np
import numpy.typing as npt

from pyllama._support.checks import Prompt, flag, instance
from pyllama._support.threads import Workers
from pyllama.chat.options import ChatOptions, Messages
from pyllama.core.context.abort import Abort
from pyllama.core.context.state import State
from pyllama.core.model.adapter import Adapters
from pyllama.core.model.model import Model, native_model
from pyllama.core.params import ContextParams
from pyllama.core.sampling.sampling import Sampling
from pyllama.core.system import release_threads
from pyllama.errors import AbortedError, BusyError, ClosedError
from pyllama.generation.completion import Completion
from pyllama.generation.fitting import prepare_to_fit
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest, Request, chat_of
from pyllama.generation.speculation.speculator import Speculate, Speculator
from pyllama.generation.stream import Producer, Stream
from pyllama.ownership import Mutex, Unique
from pyllama.session.encoder_decoder import EncoderDecoderSequence
from pyllama.session.sequence import Sequence

Returned = TypeVar("Returned")


class SessionParams(ContextParams, total=False):
    n_seq_max: int
    n_threads: int | None
    adapters: Adapters
    parallel_gpu: bool


class Session(Unique):
    """A sequence of tokens that can be extended, edited, completed and saved, from any thread.

    It always answers as a fresh session given `tokens` would, unless `remove` was told to be
    approximate. Calls take turns, and one made while a completion is open raises `BusyError`.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int | None = None,
        *,
        speculate: Speculate = True,
        **context_params: Unpack[SessionParams],
    ) -> None:
        self._speculator = Speculator(speculate, instance("model", model, Model))
        # For `deep_copy`. It needs the n_ctx that was asked for: a cache that is not unified is
        # split among the sequences, so `self._n_ctx` may be only a share of that.
        self._settings = {"n_ctx": n_ctx, **context_params, "adapters": ()}
        kind = EncoderDecoderSequence if native_model(model).has_encoder else Sequence
        sequence = kind(model, n_ctx, context_params, self._speculator)
        self._n_ctx = sequence.n_ctx
        self._mutex = Mutex(sequence)
        self._producer = Producer()
        self._worker = Workers("pyllama-session")
        # The latest completion's stream, and a weak reference to that completion.
        self._stream: Stream | None = None
        self._completion: Callable[[], Completion | None] = lambda: None
        self._closed = False

    @property
    def n_ctx(self) -> int:
        """The most tokens it holds. Unless that was given, its cache grows as they come."""
        return self._n_ctx

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def tokens(self) -> list[int]:
        return self._call(lambda sequence: sequence.tokens())

    @property
    def memory_size(self) -> int:
        """The bytes of cache that its tokens take."""
        return self._call(lambda sequence: sequence.memory_size())

    def advance(self, prompt: Prompt) -> None:
        """Append text or tokens, all or none of them."""
        self._call(lambda sequence: sequence.advance(prompt))

    def set_context(self, prompt: Prompt) -> int:
        """Replace the tokens, decoding only what differs. Returns how many it kept."""
        return self._call(lambda sequence: sequence.set_context(prompt))

    def logits(self) -> npt.NDArray[np.float32]:
        """For the token that would come next."""
        return self._call(lambda sequence: sequence.logits())

    def score(self, continuations: Iterable[Prompt]) -> list[float]:
        """The log-probability of each text or list of tokens, were it to follow next."""
        return self._call(lambda sequence: sequence.score(continuations))

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens."""
        self._call(lambda sequence: sequence.truncate(n))

    def remove(self, start: int, stop: int | None = None, approximate: bool = False) -> None:
        """Remove `tokens[start:stop]`; later tokens close the gap.

        The later tokens are decoded again when next needed. With `approximate`, their cache is kept
        where the model allows. That is fast, but the cache was computed with the removed tokens in
        view, so the answers then differ from those of a fresh session.
        """
        approximate = flag("approximate", approximate)
        self._call(lambda sequence: sequence.remove(start, stop, approximate))

    def save(self) -> State:
        """Its tokens and their cache, for `restore` in any process."""
        return self._call(lambda sequence: sequence.save())

    def restore(self, state: State) -> None:
        """Become the session that was saved. If the state is refused, nothing changes."""
        self._call(lambda sequence: sequence.restore(state))

    async def advance_async(self, prompt: Prompt) -> None:
        """`advance`, off the event loop."""
        await self._call_async(lambda sequence, abort: sequence.advance(prompt, abort))

    async def set_context_async(self, prompt: Prompt) -> int:
        """`set_context`, off the event loop."""
        return await self._call_async(lambda sequence, abort: sequence.set_context(prompt, abort))

    async def score_async(self, continuations: Iterable[Prompt]) -> list[float]:
        """`score`, off the event loop."""
        return await self._call_async(lambda sequence, abort: sequence.score(continuations, abort))

    async def save_async(self) -> State:
        """`save`, off the event loop."""
        return await self._call_async(lambda sequence, abort: sequence.save(abort))

    async def restore_async(self, state: State) -> None:
        """`restore`, off the event loop."""
        await self._call_async(lambda sequence, abort: sequence.restore(state, abort))

    def deep_copy(self) -> "Session":
        """An independent session with the same tokens and settings, and their cache if exact."""

        def copy(sequence: Sequence) -> Session:
            settings: dict[str, Any] = self._settings | {"adapters": sequence.adapters()}
            clone = Session(sequence.model, speculate=self._speculator.argument(), **settings)
            clone.restore(sequence.save())
            return clone

        return self._call(copy)

    def complete(
        self,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
    ) -> Completion:
        """Start continuing the tokens in the background. `sampling=None` is greedy."""

        def start(sequence: Sequence) -> Completion:
            tokens = sequence.tokens()
            request = Request(tokens, max_tokens, sampling, stop)
            if not tokens:
                raise ValueError(
                    "the session is empty, so there is nothing to complete; advance() it"
                )
            return self._start(sequence, PreparedRequest(request, tuple(tokens)))

        return self._call(start)

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Start on the assistant's next message, in the background.

        The chat's prompt replaces the tokens, and only what differs is decoded. The session keeps
        that prompt even if the completion is cancelled. `options` are those of docs/chat.md, such
        as `tools`, `response_format` and `drop_oldest`.
        """
        request = Request(chat_of(self.chat, messages, options), max_tokens, sampling, stop)

        def start(sequence: Sequence) -> Completion:
            return self._start(sequence, prepare_to_fit(request, sequence.model, sequence.capacity))

        return self._call(start)

    def _start(self, sequence: Sequence, prepared: PreparedRequest) -> Completion:
        """Hand a request to the worker thread. The caller holds the lock on `sequence`."""
        prepared, abort = sequence.for_decoder(prepared), Abort()
        generation = Generation(
            sequence.model, prepared, self._n_ctx, self._producer, self._speculator, abort
        )
        stream = generation.stream
        stream.on_cancel = abort.set
        completion = Completion(stream, self)
        self._completion = weakref.ref(completion)
        self._stream = stream
        try:
            # Another thread's `close` sets `_closed` and then cancels `_stream`. If it read
            # `_stream` before the line above, it missed this completion, but then we see its flag.
            self._check_not_closed()
            self._worker.start(partial(_produce, self._mutex, generation, abort))
            # The tokens change last, so that a call that raises leaves them as they were. The
            # worker cannot see them before this, because it is still waiting for our lock.
            sequence.assign(list(prepared.prompt))
        except BaseException:
            completion.cancel()
            raise
        return completion

    def close(self) -> None:
        """Cancel any open completion, wait for the call in flight, and free the context."""
        if not self._producer.can_be_waited_for():
            return
        self._producer.check_not_self("close its Session")
        self._closed = True
        if self._stream:
            self._stream.cancel()
        self._mutex.close()

    def __enter__(self) -> Self:
        self._check_not_closed()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_not_closed(self) -> None:
        self._producer.check_process("Session")
        if self._closed:
            raise ClosedError("this Session is closed; make a new one")

    def _check_no_open_completion(self) -> None:
        self._check_not_closed()
        # `_start` writes `_completion` and then `_stream`, and this reads them in the other order.
        # Otherwise we could pair a new stream with the last completion, find that one dropped, and
        # cancel a stream that someone is reading.
        stream = self._stream
        if stream and stream.open:
            if self._completion() is not None:
                raise BusyError(
                    "this Session has an open completion; read it to its end, or cancel() it, first"
                )
            stream.cancel()  # the completion was dropped, and a Ctrl-C cut its finalizer short

    def _call_locked(
        self, sequence: Sequence, method: Callable[..., Returned], *args: object
    ) -> Returned:
        # Another thread may have opened a completion while this call waited for the lock.
        self._check_no_open_completion()
        return method(sequence, *args)

    def _call(self, method: Callable[[Sequence], Returned]) -> Returned:
        self._check_no_open_completion()
        try:
            with self._mutex.lock() as sequence:
                return self._call_locked(sequence, method)
        finally:
            release_threads()  # the next decode is likely to be on another thread

    async def _call_async(self, method: Callable[[Sequence, Abort], Returned]) -> Returned:
        self._check_no_open_completion()
        abort = Abort()
        try:
            return await self._mutex.run(self._call_locked, method, abort)
        finally:
            abort.set()  # stops the work if the task was cancelled


def _produce(mutex: Mutex[Sequence], generation: Generation, abort: Abort) -> None:
    """Run one completion, on the session's worker thread."""
    producer = generation.stream.producer
    producer.thread = threading.current_thread()
    try:
        generation.start()
        with mutex.lock() as sequence:
            # A cancel opens the session to other calls. One of them may have taken the lock before
            # us and changed the tokens, so a cancelled completion must not touch the sequence.
            if generation.finish_reason:  # it ended when it was made, as with max_tokens=0
                generation.cached_tokens = generation.prompt_length
            elif not generation.stream.cancelled:
                sequence.generate(generation, abort)
    except BaseException as error:
        if not (isinstance(error, AbortedError) and abort.is_set()):
            generation.error = error
    generation.finish()
    producer.wake()
