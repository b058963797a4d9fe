"""One conversation with a model."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from pyllama._checks import Prompt, instance
from pyllama._threads import Workers
from pyllama.core.abort import Abort
from pyllama.core.model import Model
from pyllama.core.sampling import Sampling
from pyllama.core.state import State
from pyllama.core.system import release_threads
from pyllama.errors import AbortedError, BusyError, ClosedError
from pyllama.generation.completion import Completion
from pyllama.generation.conversation import Conversation
from pyllama.generation.generation import Generation
from pyllama.generation.speculation import Drafter, speculation_for
from pyllama.generation.stream import Producer, Stream
from pyllama.ownership import Mutex, Unique

Returned = TypeVar("Returned")


class Session(Unique):
    """A sequence of tokens that can be extended, edited, completed and saved, from any thread.

    It always answers as a fresh session given `tokens` would, except after `remove`. Calls take
    turns, and one made while a completion is open raises `BusyError`.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int | None = None,
        *,
        speculate: bool | Drafter = False,
        **context_params: Any,
    ) -> None:
        self._speculation = speculation_for(speculate, instance("model", model, Model))
        self._settings = {"speculate": speculate, **context_params, "adapters": ()}
        conversation = Conversation(model, n_ctx, context_params)
        self._n_ctx = conversation.n_ctx
        self._mutex = Mutex(conversation)
        self._producer = Producer()
        self._worker = Workers("pyllama-session")
        self._stream: Stream | None = None  # of the latest completion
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
        return self._call(Conversation.tokens)

    @property
    def memory_size(self) -> int:
        """The bytes of cache that its tokens take."""
        return self._call(Conversation.memory_size)

    def advance(self, prompt: Prompt) -> None:
        """Append text or tokens, all or none of them."""
        self._call(Conversation.advance, prompt)

    def set_context(self, prompt: Prompt) -> int:
        """Replace the tokens, decoding only what differs. Returns how many it kept."""
        return self._call(Conversation.set_context, prompt)

    def logits(self) -> npt.NDArray[np.float32]:
        """For the token that would come next."""
        return self._call(Conversation.logits)

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens."""
        self._call(Conversation.truncate, n)

    def remove(self, start: int, stop: int | None = None) -> None:
        """Remove `tokens[start:stop]`; later tokens close the gap.

        Their cache is kept where the model allows, which is fast, but it was computed with the
        removed tokens in view: the answers then differ from those of a fresh session.
        """
        self._call(Conversation.remove, start, stop)

    def save(self) -> State:
        return self._call(Conversation.save)

    def restore(self, state: State) -> None:
        """Become the session that was saved. If the state is refused, nothing changes."""
        self._call(Conversation.restore, state)

    async def advance_async(self, prompt: Prompt) -> None:
        await self._call_async(Conversation.advance, prompt)

    async def set_context_async(self, prompt: Prompt) -> int:
        return await self._call_async(Conversation.set_context, prompt)

    async def save_async(self) -> State:
        return await self._call_async(Conversation.save)

    async def restore_async(self, state: State) -> None:
        await self._call_async(Conversation.restore, state)

    def deep_copy(self) -> "Session":
        """An independent session with the same tokens, cache and settings."""

        def copy(conversation: Conversation) -> Session:
            settings: dict[str, Any] = self._settings | {"adapters": conversation.adapters()}
            twin = Session(conversation.model, self._n_ctx, **settings)
            twin.restore(conversation.save())
            return twin

        return self._call(copy)

    def complete(
        self,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
    ) -> Completion:
        """Start continuing the tokens in the background. `sampling=None` is greedy."""

        def start(conversation: Conversation) -> Completion:
            generation = Generation(
                conversation.model,
                self._producer,
                conversation.tokens(),
                self._n_ctx,
                max_tokens,
                sampling,
                stop,
                self._speculation,
            )
            if not generation.tokens:
                raise ValueError(
                    "the session is empty, so there is nothing to complete; advance() it"
                )
            abort = Abort()
            generation.stream.on_cancel = abort.set
            completion = Completion(generation.stream, self)
            self._stream = generation.stream
            try:
                self._check_not_closed()  # close() may have come too early to see this stream
                self._worker.start(partial(_produce, self._mutex, generation, abort))
            except BaseException:
                completion.cancel()
                raise
            return completion

        return self._call(start)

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
        if self._stream and self._stream.open:
            raise BusyError(
                "this Session has an open completion; read it to its end, or cancel() it, first"
            )

    def _in_turn(
        self, conversation: Conversation, method: Callable[..., Returned], *args: object
    ) -> Returned:
        self._check_free()  # again, as a completion may have been opened while this call waited
        return method(conversation, *args)

    def _call(self, method: Callable[..., Returned], *args: object) -> Returned:
        self._check_free()
        try:
            with self._mutex.lock() as conversation:
                return self._in_turn(conversation, method, *args)
        finally:
            release_threads()  # the next decode is likely to be on another thread

    async def _call_async(self, method: Callable[..., Returned], *args: object) -> Returned:
        self._check_free()
        abort = Abort()
        try:
            return await self._mutex.run(self._in_turn, method, *args, abort)
        finally:
            abort.set()  # stops the work if the task was cancelled


def _produce(mutex: Mutex[Conversation], generation: Generation, abort: Abort) -> None:
    producer = generation.stream.producer
    producer.thread = threading.current_thread()
    generation.start()
    try:
        with mutex.lock() as conversation:
            # Once it is cancelled, other calls may get in first and change the tokens.
            if generation.ending:
                generation.cached = generation.prompt_length
            elif not generation.stream.cancelled:
                conversation.generate(generation, abort)
    except BaseException as error:
        if not (isinstance(error, AbortedError) and abort.is_set()):
            generation.ending = error
    generation.finish()
    producer.wake()
