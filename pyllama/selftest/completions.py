"""Completions that one thread starts, and others read, cancel or drop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from pyllama import Completion, Engine, Result, Session
from pyllama.selftest.base import OnTinyModel
from pyllama.selftest.oracle import check_greedy, expect
from pyllama.testing import operation


@dataclass(eq=False)
class Pending:
    """A completion that nobody has read yet, with what is needed to check its result."""

    completion: Completion
    source: Session | Engine
    max_tokens: int
    prompt: Callable[[Result], list[int]]
    cancelled: bool = False
    is_chat: bool = False
    steering: float = 0


async def _read_async(completion: Completion) -> str:
    return "".join([piece async for piece in completion])


class Completions(OnTinyModel):
    def __init__(self) -> None:
        super().__init__()
        self._pieces = self._model.pieces
        self._pending: deque[Pending] = deque(maxlen=12)  # older ones are dropped unread

    def _check(self, pending: Pending, streamed: str | None = None) -> Result:
        result = pending.completion.result()
        prompt, count = pending.prompt(result), len(result.tokens)
        expect(result.prompt_tokens, len(prompt), "prompt_tokens")
        check_greedy(prompt, result.tokens, pending.steering)
        text = b"".join([self._pieces[token] for token in result.tokens]).decode(errors="replace")
        if pending.is_chat:
            whole = "".join(delta.content for delta in pending.completion.stream_deltas())
            expect(result.message, {"role": "assistant", "content": whole}, "the message")
            expect(whole.strip(), text.strip(), "the content")
            text = whole
        expect(result.text, text, "the text")
        expect(text if streamed is None else streamed, text, "the streamed text")
        reasons = {
            "length": count == pending.max_tokens,
            "context_full": len(prompt) + count == pending.source.n_ctx,
            "cancelled": pending.cancelled or pending.source.closed,
        }
        if not reasons.get(result.finish_reason) or count > pending.max_tokens:
            raise AssertionError(f"{result} cannot come of max_tokens={pending.max_tokens}")
        return result

    @operation(weight=10)
    def read(self, random: Random) -> None:
        try:
            pending = self._pending.popleft()
        except IndexError:
            return
        way = random.random()
        if way < 0.1:
            self._check(pending, asyncio.run(_read_async(pending.completion)))
        else:
            self._check(pending, "".join(pending.completion) if way < 0.6 else None)

    @operation(weight=2)
    def cancel(self, random: Random) -> None:
        try:
            # It stays in the queue, so that another thread may be reading it as it is cancelled.
            pending = self._pending[random.choice([0, -1])]
        except IndexError:
            return
        pending.cancelled = True
        pending.completion.cancel()

    @operation(weight=1)
    def drop_completion(self, random: Random) -> None:
        with contextlib.suppress(IndexError):
            garbage: list[object] = [self._pending.pop()]
            # Half of the time it is left in a cycle, for whichever thread next collects garbage.
            garbage.append(random.choice([None, garbage]))
