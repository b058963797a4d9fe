"""Asserting which threads may use an object, by trying its methods from other threads.

In each assertion, `calls` maps a method's name to a function that takes the object and calls that
method with real arguments. `ignore` names methods to leave out.
"""

import contextlib
import sys
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pyllama.errors import BusyError, MovedError, OwnershipError, WrongThreadError
from pyllama.ownership.bound import OwnerChecked
from pyllama.ownership.owner import this_thread
from pyllama.testing.interleaving import PATIENCE, Actor
from pyllama.testing.members import Calls, Member, bound_objects, members

# Methods with these names would end the object, change it or block. An assertion that expects its
# calls to succeed therefore tries them only if `calls` names them.
_DESTRUCTIVE = {"close", "aclose", "shutdown", "stop", "cancel", "release", "join", "wait"}
_DESTRUCTIVE |= {"send", "receive", "reclaim", "acquire", "__enter__", "__aenter__"}
_DESTRUCTIVE |= {"clear", "reset", "set", "pop", "complete", "__next__", "__anext__"}

_THREADS, _ROUNDS = 4, 10


def assert_thread_bound(
    obj: object,
    calls: Calls | None = None,
    *,
    ignore: Collection[str] = (),
    error: type[Exception] = WrongThreadError,
) -> None:
    """Assert that every public method and property raises `error` on another thread."""
    __tracebackhide__ = True
    if not (isinstance(error, type) and issubclass(error, Exception)):
        raise TypeError(f"error must be an exception class, not {error!r:.80}")
    tried = [member for member in members(obj, calls, ignore) if member.name != "closed"]
    if not tried:
        raise AssertionError(f"a {type(obj).__name__} has no public method or property to try")
    with Actor("stranger") as stranger:
        if error is not WrongThreadError:  # another library may look at the arguments first
            tried = _without_wrong_arguments(obj, tried, stranger)
        # The destructive methods are tried only once all others were refused. Otherwise we would
        # really close an object that has no protection.
        for destructive in (False, True):
            group = [member for member in tried if (member.name in _DESTRUCTIVE) == destructive]
            _report(obj, "thread-bound", stranger.do(_not_refused, obj, group, error))


def _without_wrong_arguments(obj: object, tried: list[Member], stranger: Actor) -> list[Member]:
    """`tried` less the methods that raise TypeError for the None that we pass, with a warning."""
    guessed = [each for each in tried if each.is_guess and each.name not in _DESTRUCTIVE]
    skipped = [each for each in guessed if isinstance(stranger.do(each.attempt, obj), TypeError)]
    if skipped:
        warnings.warn(
            f"these methods of the {type(obj).__name__} refuse None for their arguments, and were "
            f"skipped: {', '.join(each.name for each in skipped)}. Say in `calls` how to call them",
            stacklevel=3,
        )
    return [each for each in tried if each not in skipped]


def assert_sendable(obj: Any, calls: Calls | None = None, *, ignore: Collection[str] = ()) -> None:
    """Assert that the object, with all it holds, works on the thread that it is sent to.

    pyllama's shared objects need no `send()`; of them, this asserts that they can be shared.
    """
    __tracebackhide__ = True
    if not hasattr(obj, "send"):
        ours = any(kind.__module__.startswith("pyllama.") for kind in type(obj).__mro__)
        if ours and not isinstance(obj, OwnerChecked):
            return assert_shareable(obj, calls, ignore=ignore)
        _report(obj, "sendable", ["send is missing: derive from ThreadBound, or send its holder"])
    tried = _harmless_members(obj, calls, ignore)
    baseline = _baseline_outcomes(obj, "sendable", tried)
    try:
        parcel = obj.send()
    except Exception as error:
        raise AssertionError(f"{type(obj).__name__}.send raised {error!r}") from error
    faults = [f"{path} stayed behind: adopt() it" for path in _owned_here(obj)]
    with Actor("receiver") as receiver:
        try:
            if not faults:  # With a part left behind, these calls might really run.
                faults += _not_refused(obj, tried, MovedError, "in transit")
        finally:
            received = receiver.do(parcel.receive)
        try:
            if received is not obj:
                faults.append("receive returned another object")
            faults += receiver.do(_failures, received, tried, baseline, "after it was received")
            if not faults:
                faults += _not_refused(obj, tried, WrongThreadError, "on the thread that sent it")
        finally:
            receiver.do(received.send).receive()
    _report(obj, "sendable", faults)
    _warn_if_nothing_ran(obj, calls, ignore, baseline)


def assert_shareable(
    obj: object, calls: Calls | None = None, *, ignore: Collection[str] = ()
) -> None:
    """Assert that several threads can call the object at once. `BusyError` is allowed.

    It cannot know a wrong result from a right one: assert that in `calls`.
    """
    __tracebackhide__ = True
    if isinstance(obj, OwnerChecked):
        names = [member.name for member in members(obj, calls, ignore) if member.name != "closed"]
        _report(obj, "shareable", [f"{', '.join(names)}: only for its owner; put it in a Mutex"])
    tried = _harmless_members(obj, calls, ignore)
    baseline = _baseline_outcomes(obj, "shareable", tried)
    together = threading.Barrier(_THREADS, timeout=PATIENCE)

    def hammer() -> list[str]:
        faults = []
        for member in tried:
            together.wait()
            faults += _failures(obj, [member] * _ROUNDS, baseline, "on another thread", BusyError)
        return faults

    with _eager_switching(), contextlib.ExitStack() as stack:
        sharers = [stack.enter_context(Actor(f"sharer {n}")) for n in range(_THREADS)]
        results = [sharer.start(hammer) for sharer in sharers]
    by_member = {fault.split()[0]: fault for result in results for fault in result.result()}
    held = [f"{path} belongs to one thread: put it in a Mutex" for path in _owned_here(obj)]
    _report(obj, "shareable", [*by_member.values(), *held])
    _warn_if_nothing_ran(obj, calls, ignore, baseline)


def _warn_if_nothing_ran(
    obj: object, calls: Calls | None, ignore: Collection[str], baseline: dict[str, type]
) -> None:
    if type(None) not in baseline.values():
        names = [member.name for member in members(obj, calls, ignore) if member.name != "closed"]
        warnings.warn(
            f"no method of this {type(obj).__name__} could be checked. Skipped, since they take "
            f"arguments, raise or would disturb it: {', '.join(names) or 'it has none'}. "
            "Say in `calls` how to call them",
            stacklevel=3,
        )


def _harmless_members(obj: object, calls: Calls | None, ignore: Collection[str]) -> list[Member]:
    return [
        member
        for member in members(obj, calls, ignore)
        if member.is_from_calls or not (member.is_guess or member.name in {*_DESTRUCTIVE, "closed"})
    ]


def _baseline_outcomes(obj: object, quality: str, tried: list[Member]) -> dict[str, type]:
    """Try each member on the calling thread, and return the type of its error, or `NoneType`.

    A method may raise on any thread, as `logits` does before the first decode. The same error on
    another thread is then not a fault.
    """
    __tracebackhide__ = True
    errors = [(member, member.attempt(obj)) for member in tried]
    faults = [
        f"{member.name} raised {error!r} on the calling thread"
        for member, error in errors
        if error and (member.is_from_calls or isinstance(error, OwnershipError))
    ]
    _report(obj, quality, faults)
    return {member.name: type(error) for member, error in errors}


def _not_refused(
    obj: object, tried: Iterable[Member], expected: type, where: str = "on another thread"
) -> list[str]:
    """Try each member, and describe those that do not raise `expected`."""
    faults = []
    for member in tried:
        error = member.attempt(obj)
        if error is None:
            faults.append(f"{member.name} ran {where}")
        elif not isinstance(error, expected):
            hint = "; if that is for its arguments, name it in calls" if member.is_guess else ""
            faults.append(f"{member.name} raised {error!r} {where}, not {expected.__name__}{hint}")
    return faults


def _failures(
    obj: object, tried: Iterable[Member], baseline: dict[str, type], where: str, *allowed: type
) -> list[str]:
    """Try each member, and describe those that raise what neither `baseline` nor `allowed` has."""
    return [
        f"{member.name} raised {error!r} {where}"
        for member in tried
        if (error := member.attempt(obj)) and type(error) not in (baseline[member.name], *allowed)
    ]


def _owned_here(obj: object) -> list[str]:
    """The paths, such as `Writer.ctx`, of what `obj` holds that belongs to the calling thread."""
    return [
        path for path, found in bound_objects(obj) if found.__ownership__.owner is this_thread.owner
    ]


def _report(obj: object, quality: str, faults: list[str]) -> None:
    __tracebackhide__ = True
    if faults:
        raise AssertionError("\n  ".join([f"this {type(obj).__name__} is not {quality}:", *faults]))


@contextlib.contextmanager
def _eager_switching() -> Iterator[None]:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
