"""Running the code that a call has put off.

Calling a generator function, an async function or a context manager runs none of its body. A test
that dropped the result would pass whatever that body does. We look at the result and not at the
function, because a lambda or a decorator can return any of these.
"""

import asyncio
import contextlib
import gc
import inspect
import traceback
from collections.abc import Callable, Coroutine, Iterator
from types import AsyncGeneratorType, FrameType
from typing import Any, TypeAlias

from pyllama._support.block import InterruptSafeContextManager

RunCoroutine: TypeAlias = Callable[[Coroutine[Any, Any, None]], object]

NEVER_AWAITED = "coroutine .* was never awaited"  # the text of Python's RuntimeWarning

# These classes have no public names.
_ContextManager: Any = type(contextlib.contextmanager(iter)(()))
_AsyncContextManager: Any = type(contextlib.asynccontextmanager(iter)(()))  # type: ignore[arg-type]


def run_deferred(result: Any, run_coroutine: RunCoroutine, *, exhaust: bool) -> None:
    """Run what `result` stands for. Without `exhaust`, a generator stops at its first item."""
    if _needs_loop(result):
        try:
            run_coroutine(_run_async(result, exhaust))
        finally:
            if inspect.iscoroutine(result) and not result.cr_suspended:
                result.close()  # If it could not be started, Python would warn of that as well.
    else:
        _run_plain(result, exhaust)


def _needs_loop(result: object) -> bool:
    return (
        _is_unstarted_awaitable(result)
        or inspect.isasyncgen(result)
        or isinstance(result, _AsyncContextManager)
    )


def _is_unstarted_awaitable(result: object) -> bool:
    # A task runs whether or not we await it, and may be meant to run for ever.
    return inspect.isawaitable(result) and not asyncio.isfuture(result)


def _run_plain(result: Any, exhaust: bool) -> None:
    if inspect.isgenerator(result):
        with contextlib.closing(result):
            for _ in result:
                if not exhaust:
                    break
    elif isinstance(result, (_ContextManager, InterruptSafeContextManager)):
        with result:
            pass


async def _run_async(result: Any, exhaust: bool) -> None:
    while _is_unstarted_awaitable(result):
        result = await result
    if inspect.isasyncgen(result):
        async with contextlib.aclosing(result):
            async for _ in result:
                if not exhaust:
                    break
    elif isinstance(result, _AsyncContextManager):
        async with result:
            pass
    else:
        _run_plain(result, exhaust)


def loop_error(context: dict[str, Any]) -> BaseException:
    """The exception for what asyncio tells a loop's exception handler."""
    error: BaseException = context.get("exception") or RuntimeError("asyncio reported a fault")
    error.add_note(context["message"])
    return error


def await_stack(task: "asyncio.Task[Any]") -> str:
    """Where the task waits, outermost call first. `Task.get_stack` has only that one frame."""
    frames = [
        (frame, frame.f_lineno)
        for frame in awaiting_frames(task.get_coro())
        if frame.f_globals is not globals()
    ]
    return "".join(traceback.StackSummary.extract(frames).format())


def awaiting_frames(awaited: object) -> Iterator[FrameType]:
    while awaited is not None:
        if frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "ag_frame", None):
            yield frame
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "ag_await", None)
        else:
            # `async for` awaits a helper object, which has no attribute for its generator.
            held = gc.get_referents(awaited)
            awaited = next((each for each in held if type(each) is AsyncGeneratorType), None)
