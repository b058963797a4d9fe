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
from pyllama.chat.options import Chat, ChatOptions, Messages
from pyllama.core.context.abort import Abort
from pyllama.core.context.state import State
from pyllama.core.model.adapter import Adapters
from pyllama.core.model.model import Model, native_model
from pyllama.core.params import ContextParams
from pyllama.core.sampling.sampling import Sampling
from pyllama.core.system import release_threads
from pyllama.errors import AbortedError, BusyError, ClosedError
from pyllama.generation.completion import Completion
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest, Request, prepare
from pyllama.generation.speculation.drafters import Speculate, Speculator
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
        speculate: Speculate = False,
        **context_params: Unpack[SessionParams],
    ) -> None:
        self._speculator = Speculator(speculate, instance("model", model, Model))
        # The n_ctx that was asked for: with a split cache, the session's own is only a share of it.
        self._settings = {"n_ctx": n_ctx, **context_params, "adapters": ()}
        kind = EncoderDecoderSequence if native_model(model).has_encoder else Sequence
        sequence = kind(model, n_ctx, context_params, self._speculator)
        self._n_ctx = sequence.n_ctx
        self._mutex = Mutex(sequence)
        self._producer = Producer()
        self._worker = Workers("pyllama-session")
        self._stream: Stream | None = None  # of the latest completion
        self._completion: Callable[[], Completion | None] = lambda: None
        self._closed = False

    @property
    def n_ctx(self) -> int:
        """The most tokens it holds."""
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

        The chat's prompt replaces the tokens, and only what differs is decoded. `options` are
        those of docs/chat.md, such as `tools`, `response_format` and `drop_oldest`.
        """
        request = Request(Chat(messages, **options), max_tokens, sampling, stop)

        def start(sequence: Sequence) -> Completion:
            return self._start(sequence, prepare(request, sequence.model, self._n_ctx))

        return self._call(start)

    def _start(self, sequence: Sequence, request: PreparedRequest) -> Completion:
        request = sequence.request(request)
        stream, abort = Stream(self._producer), Abort()
        speculation = partial(self._speculator.for_completion, abort)
        generation = Generation(sequence.model, request, stream, self._n_ctx, speculation)
        stream.on_cancel = abort.set
        completion = Completion(stream, self)
        self._completion = weakref.ref(completion)
        self._stream = stream
        try:
            self._check_not_closed()  # close() may have come too early to see this stream
            self._worker.start(partial(_produce, self._mutex, generation, abort))
            # Last, so that a refusal changes nothing. The worker is still waiting for the lock.
            sequence.assign(list(request.prompt))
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

    def _check_free(self) -> None:
        self._check_not_closed()
        stream = self._stream  # read first, so that the completion is its own or a later one
        if stream and stream.open:
            if self._completion() is not None:
                raise BusyError(
                    "this Session has an open completion; read it to its end, or cancel() it, first"
                )
            stream.cancel()  # it was dropped, and a Ctrl-C cut its finalizer short

    def _in_turn(
        self, sequence: Sequence, method: Callable[..., Returned], *args: object
    ) -> Returned:
        self._check_free()  # again, as a completion may have been opened while this call waited
        return method(sequence, *args)

    def _call(self, method: Callable[[Sequence], Returned]) -> Returned:
        self._check_free()
        try:
            with self._mutex.lock() as sequence:
                return self._in_turn(sequence, method)
        finally:
            release_threads()  # the next decode is likely to be on another thread

    async def _call_async(self, method: Callable[[Sequence, Abort], Returned]) -> Returned:
        self._check_free()
        abort = Abort()
        try:
            return await self._mutex.run(self._in_turn, method, abort)
        finally:
            abort.set()  # stops the work if the task was cancelled


def _produce(mutex: Mutex[Sequence], generation: Generation, abort: Abort) -> None:
    producer = generation.stream.producer
    producer.thread = threading.current_thread()
    try:
        generation.start()
        with mutex.lock() as sequence:
            # Once it is cancelled, other calls may get in first and change the tokens.
            if generation.ending:
                generation.cached = generation.prompt_length
            elif not generation.stream.cancelled:
                sequence.generate(generation, abort)
    except BaseException as error:
        if not (isinstance(error, AbortedError) and abort.is_set()):
            generation.error = error
    generation.finish()
    producer.wake()
