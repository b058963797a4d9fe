"""Computing the start of a chat's next prompt while the user reads the answer.

A template that drops past reasoning writes an answer differently once it is history:

    what the model wrote:    ... assistant <think>Hm.</think> Paris.
    the next turn's prompt:  ... assistant Paris. user

So the next turn would have to read the whole answer again. The engine does that beforehand, but
only while it has nothing else to do, and a new request interrupts it in the middle of a batch.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pyllama._support.logs import logger
from pyllama._support.threads import Workers
from pyllama.chat.options import Chat
from pyllama.core.context.abort import Abort
from pyllama.core.context.step import Feed
from pyllama.core.media.chunks import chunk_around
from pyllama.core.model.model import Model
from pyllama.engine.cache import CacheManager
from pyllama.engine.job import CachedText, Job
from pyllama.engine.pacing import SMALLEST_CHUNK, TILE
from pyllama.errors import AbortedError
from pyllama.generation.request import Request
from pyllama.generation.result import Result

MAX_CHATS = 8  # a server that has had no pause for more answers than this forgets the oldest
_TRIES = 3
_SHORTEST_PAUSE = 0.05  # seconds

_log = logger.getChild("engine")


class ReadAhead:
    """Used by the engine's thread, except that any thread may set `interrupt`.

    Prompts are rendered on a worker thread, which reports back through `post`.
    """

    def __init__(
        self,
        model: Model,
        cache: CacheManager,
        max_length: int,
        post: Callable[[Callable[[], object]], object],
        apply_adapters: Callable[[CachedText], None],
    ) -> None:
        self.interrupt = Abort()
        self._model, self._cache, self._max_length = model, cache, max_length
        self._post, self._apply_adapters = post, apply_adapters
        self._worker = Workers("pyllama-read-ahead")
        self._to_render = deque[Callable[[], None]](maxlen=MAX_CHATS)
        self._to_decode = deque[CachedText](maxlen=MAX_CHATS)
        self._is_rendering = False  # one at a time, so that the rest stay in the bounded queue
        self._needless = 0  # how many prompts in a row turned out to be cached already
        # To interrupt a recurrent model would spoil its states, so it gets small batches instead.
        self._chunk, self._abort = TILE, self.interrupt
        if model.is_recurrent:
            self._chunk, self._abort = SMALLEST_CHUNK, Abort()

    def add(self, job: Job, result: Result) -> None:
        """Note a chat's answer. After a call, the next turn comes soon and keeps the reasoning."""
        prepared = job.generation.prepared
        is_answer = result.finish_reason not in ("tool_calls", "cancelled", "context_full")
        if not is_answer or not prepared.chat or len(result.tokens) < SMALLEST_CHUNK:
            return
        # Some templates rewrite an answer though they have no reasoning. A few tries show that.
        if prepared.chat.reasoning_closer or self._needless < _TRIES:
            prompt = CachedText([], job.adapters, job.scope)
            self._to_render.append(partial(self._render, prompt, prepared.request, result.text))

    def step(self) -> bool:
        """Do a little of the work. Return False if there is none to do now."""
        if self._to_render and not self._is_rendering:
            with contextlib.suppress(RuntimeError):  # no thread can be started
                self._worker.start(partial(self._in_a_pause, self._to_render.pop()))
                self._is_rendering = True
            return True
        if not self._to_decode:
            return False
        prompt = self._to_decode[0]
        try:
            if self._decode_chunk(prompt):
                return True
        except AbortedError:
            return True
        except Exception as error:
            _log.warning("reading ahead failed, which costs only time: %r", error)
        finally:
            self._cache.release(prompt)
        self._to_decode.popleft()
        return True

    def _in_a_pause(self, render: Callable[[], None]) -> None:
        """A program sends its next request at once, and rendering would take a core from that."""
        try:
            time.sleep(_SHORTEST_PAUSE)
            if self.interrupt.is_set():
                self._post(partial(self._to_render.append, render))
            else:
                render()
        finally:
            self._post(partial(setattr, self, "_is_rendering", False))

    def _render(self, prompt: CachedText, request: Request, answer: str) -> None:
        from pyllama.chat.format import start_of_next_prompt  # Jinja is slow to import

        chat = request.input
        if not isinstance(chat, Chat) or chat.continue_final_message:
            return
        # Most clients do not send the reasoning back, so the template's own rule does not matter.
        chat = replace(chat, messages=[*chat.messages, {"role": "assistant", "content": answer}])
        try:
            prompt.tokens = start_of_next_prompt(
                self._model, chat, self._max_length, request.max_tokens
            )
        except Exception as error:  # the next turn will meet the same, and its client will hear
            _log.debug("the next prompt cannot be foreseen: %r", error)
        else:
            self._post(partial(self._rendered, prompt))

    def _rendered(self, prompt: CachedText) -> None:
        if len(prompt.tokens) - self._cache.at_hand(prompt) < SMALLEST_CHUNK:
            self._needless += 1
        else:
            self._needless = 0
            self._to_decode.append(prompt)

    def _decode_chunk(self, prompt: CachedText) -> bool:
        """Return whether more is left. Between chunks, the tokens are in an idle sequence."""
        cache, tokens = self._cache, prompt.tokens
        prefix, saved = cache.best_prefix(prompt)
        if saved or prefix.length == len(tokens):  # what has left the context is not expected soon
            return False
        cache.allocate(prompt, prefix)
        assert prompt.seq is not None
        start = cache.memory.cached(prompt.seq)
        _, stop = chunk_around(tokens, min(start + self._chunk, len(tokens)))
        while cache.used() + stop - start > cache.cells:
            if not cache.evict():  # to grow would take too long for work that must give way
                return False
        cache.memory.remove(prompt.seq, start)
        self._apply_adapters(prompt)
        cache.context.generate([Feed(tokens[start:stop], prompt.seq)], self._abort)
        if stop == len(tokens):
            cache.write(prompt.seq)
        return stop < len(tokens)
