"""Places where the slow preparation of a request can be stopped.

Rendering a chat or decoding pictures runs on the caller's thread, and Python cannot stop a thread
from outside. So that code calls `cancellation_point()` between its pieces of work. The call does
nothing unless a hook is set. A server's hook raises `AbortedError` if the client has left, if the
server is shutting down, or if the work is to start again later so that cheaper work goes first.
An `Embedder` sets one too, to stop tokenizing for a call that has been given up.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from typing import TypeVar

_T = TypeVar("_T")

hook: ContextVar[Callable[[], None] | None] = ContextVar("cancellation_hook", default=None)


def cancellation_point() -> None:
    if check := hook.get():
        check()


def call_with_hook(check: Callable[[], None], function: Callable[[], _T]) -> _T:
    """Call `function`, whose cancellation points call `check`."""
    context = copy_context()
    context.run(hook.set, check)
    return context.run(function)


def cancellable(items: Iterable[_T]) -> Iterator[_T]:
    """The items, with a cancellation point after every 64. For loops whose steps are all short."""
    for count, item in enumerate(items, 1):
        yield item
        if count % 64 == 0:
            cancellation_point()
