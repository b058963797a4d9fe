"""Context managers that clean up wherever a Ctrl-C lands.

Python runs signal handlers at the start of a Python function, after a call into C, and when a loop
jumps back. So a `KeyboardInterrupt` can be raised as an `__exit__` written in Python starts, before
its first line. With `contextlib.contextmanager`, the generator's `finally` then runs only when the
generator is freed. The traceback keeps it alive, and a REPL keeps the last traceback.

`@block` is used like `@contextmanager`, and has no such gap:

    @block
    def marked_busy(flags):
        try:
            flags.add("busy")
            yield
        finally:
            flags.discard("busy")

    with marked_busy(flags):
        ...

Wherever an interrupt lands, "busy" is gone from `flags` by the time the exception leaves the
`with`. That relies on two rules, which every such generator must follow:

- It acquires inside the `try`, because an interrupt can land just after the call that acquires.
- Its `finally` releases with one call into C, such as `set.discard`. A call to a Python function
  can be interrupted as it starts, so a `finally` that needs one must try it a second time.
"""

import functools
import io
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Yielded = TypeVar("Yielded")


class InterruptSafeContextManager(io.IOBase, Generic[Yielded]):
    """Runs a generator up to its `yield` on entry, and closes the generator on exit.

    The class derives from `IOBase` only to inherit an `__exit__` that is written in C. That
    `__exit__` calls `self.close()`, which `__enter__` sets to the generator's own `close`, also
    written in C. So no signal handler can run between the end of the `with` block and the start of
    the generator's `finally`.
    """

    def __init__(self, start: Callable[[], Generator[Yielded, None, None]]) -> None:
        self._start = start
        self._entered = False

    def __enter__(self) -> Yielded:  # type: ignore[override]
        if self._entered:
            raise RuntimeError("this has served a `with` block already; make a new one for each")
        self._entered = True
        generator = self._start()
        self.__dict__["close"] = generator.close
        try:
            return next(generator)
        except BaseException:
            generator.close()
            raise

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, run each call of `function` in a `with` block of its own."""

        @functools.wraps(function)
        def in_block(*args: object, **kwargs: object) -> object:
            with InterruptSafeContextManager(self._start):
                return function(*args, **kwargs)

        return in_block


def block(
    function: Callable[Arguments, Generator[Yielded, None, None]],
) -> Callable[Arguments, "AbstractContextManager[Yielded, None]"]:
    """Like `contextmanager`, but safe under Ctrl-C if the generator follows the rules above.

    The generator is closed at its `yield`, so it never sees an exception from the `with` block.
    """

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        return InterruptSafeContextManager(functools.partial(function, *args, **kwargs))

    return make


@block
def holding(lock: Any) -> Generator[None, None, None]:
    """A `with lock` that always releases the lock.

    On Python 3.14, a Ctrl-C can land after a plain `with lock` has taken the lock, but before the
    block that would release it has begun.
    """
    held: list[bool] = []
    try:
        # This acquires the lock and records that in one call into C. With two statements, an
        # interrupt could land between them.
        held.extend(map(lock.acquire, [True]))
        yield
    finally:
        if held:
            lock.release()
