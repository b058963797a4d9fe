"""`with` blocks that end properly wherever a Ctrl-C lands.

Python runs signal handlers at the start of a function, after a call into C, and on a loop's way
back. So an `__exit__` written in Python may never get to its first line, and what it should have
given back is held for as long as the traceback is, which in a REPL is for good.
"""

import functools
import io
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Yielded = TypeVar("Yielded")


class InterruptSafeContextManager(io.IOBase, Generic[Yielded]):
    """An `IOBase` for its `__exit__` alone, which is written in C and calls `self.close()`.

    That is the generator's `close`, also in C, so no handler runs before its `finally` begins.
    """

    def __init__(self, start: Callable[[], Generator[Yielded, None, None]]) -> None:
        self._start = start
        self._entered = False

    def __enter__(self) -> Yielded:  # type: ignore[override]
        if self._entered:
            raise RuntimeError("this has served a `with` block already; make a new one for each")
        self._entered = True
        steps = self._start()
        self.__dict__["close"] = steps.close
        try:
            return next(steps)
        except BaseException:
            steps.close()
            raise

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: object, **kwargs: object) -> object:
            with InterruptSafeContextManager(self._start):
                return function(*args, **kwargs)

        return in_block


def block(
    steps: Callable[Arguments, Generator[Yielded, None, None]],
) -> Callable[Arguments, "AbstractContextManager[Yielded, None]"]:
    """Like `contextmanager`, but the generator does not see the block's exception.

    It takes inside its `try`. Its `finally` gives back by a call into C, or else tries a second
    time when the first is interrupted.
    """

    @functools.wraps(steps)
    def make(*args: Any, **kwargs: Any) -> Any:
        return InterruptSafeContextManager(functools.partial(steps, *args, **kwargs))

    return make


@block
def holding(lock: Any) -> Generator[None, None, None]:
    """As `with lock`, where on Python 3.14 a Ctrl-C can land after the lock is taken."""
    held: list[bool] = []
    try:
        held.extend(map(lock.acquire, [True]))  # taken and noted in one call into C
        yield
    finally:
        if held:
            lock.release()
