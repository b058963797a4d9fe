"""Asserting which threads may use an object, by trying its methods from other threads.

In each assertion, `calls` maps a method's name to a function that takes the object and calls that
method with real arguments. `ignore` names methods to leave out. A method that an assertion cannot
call, and that neither of them names, makes it fail: to pass would claim more than was checked.
"""

import contextlib
import re
import sys
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pyllama.errors import BusyError, MovedError, OwnershipError, WrongThreadError
from pyllama.ownership.bound import OwnerChecked
from pyllama.ownership.owner import this_thread
from pyllama.testing.deferred import NEVER_AWAITED
from pyllama.testing.interleaving import PATIENCE, Actor
from pyllama.testing.members import Calls, Member, bound_objects, is_pyllamas, members

# Methods with these names would end the object, change it or block. An assertion that expects its
# calls to succeed therefore tries them only if `calls` names them.
_DESTRUCTIVE = {"close", "aclose", "shutdown", "stop", "cancel", "release", "join", "wait"}
_DESTRUCTIVE |= {"send", "receive", "reclaim", "acquire", "__enter__", "__aenter__"}
_DESTRUCTIVE |= {"clear", "reset", "set", "pop", "complete", "__next__", "__anext__"}
_LEFT_ALONE = "might end, change or block the object"
_STATIC = "is a static or class method"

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
    tried = _needing_the_owner(obj, calls, ignore)
    if not tried:
        raise AssertionError(f"a {type(obj).__name__} has no public method or property to try")
    with Actor("stranger") as stranger:
        # The destructive methods are tried only once all others were refused. Otherwise we would
        # really close an object that has no protection.
        for destructive in (False, True):
            group = [member for member in tried if (member.name in _DESTRUCTIVE) == destructive]
            _report(obj, "thread-bound", stranger.do(_not_refused, obj, group, error))


def assert_sendable(
    obj: Any, calls: Calls | None = None, *, ignore: Collection[str] = ()
) -> dict[str, str]:
    """Assert that the object, with all it holds, works on the thread that it is sent to.

    pyllama's shared objects need no `send()`; of them, this asserts that they can be shared.
    Returns the methods that it did not check, each with the reason.
    """
    __tracebackhide__ = True
    if not hasattr(obj, "send"):
        ours = any(map(is_pyllamas, type(obj).__mro__))
        if ours and not isinstance(obj, OwnerChecked):
            return assert_shareable(obj, calls, ignore=ignore)
        _report(obj, "sendable", ["send is missing: derive from ThreadBound, or send its holder"])
    trial = _try_on_calling_thread(obj, "sendable", calls, ignore)
    tried, baseline = trial.tried, trial.baseline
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
    return _conclude(obj, "sendable", faults, trial)


def assert_shareable(
    obj: object, calls: Calls | None = None, *, ignore: Collection[str] = ()
) -> dict[str, str]:
    """Assert that several threads can call the object at once. `BusyError` is allowed.

    It cannot know a wrong result from a right one: assert that in `calls`. Returns the methods
    that it did not check, each with the reason.
    """
    __tracebackhide__ = True
    if isinstance(obj, OwnerChecked):
        names = [member.name for member in _needing_the_owner(obj, calls, ignore)]
        _report(obj, "shareable", [f"{', '.join(names)}: only for its owner; put it in a Mutex"])
    trial = _try_on_calling_thread(obj, "shareable", calls, ignore)
    tried, baseline = trial.tried, trial.baseline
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
    return _conclude(obj, "shareable", [*by_member.values(), *held], trial)


def _needing_the_owner(obj: object, calls: Calls | None, ignore: Collection[str]) -> list[Member]:
    return [it for it in members(obj, calls, ignore) if it.name != "closed" and not it.is_static]


@dataclass
class _Trial:
    """Which members an assertion calls, and what those did on the calling thread."""

    tried: list[Member] = field(default_factory=list)
    # The type of each tried member's error, or `NoneType`. A method may raise on any thread, as
    # `logits` does before the first decode. The same error on another thread is then not a fault.
    baseline: dict[str, type] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)  # for each name, the reason


def _try_on_calling_thread(
    obj: object, quality: str, calls: Calls | None, ignore: Collection[str]
) -> _Trial:
    __tracebackhide__ = True
    trial, faults = _Trial(), []
    for member in members(obj, calls, ignore):
        name = member.name
        if not member.is_from_calls:
            if name == "closed" or (name, quality) == ("send", "sendable"):
                continue  # Any thread may read `closed`, and `assert_sendable` itself calls `send`.
            if member.is_static:
                trial.unchecked[name] = _STATIC
                continue
            if member.is_guess or name in _DESTRUCTIVE:
                trial.unchecked[name] = "needs arguments" if member.is_guess else _LEFT_ALONE
                continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", NEVER_AWAITED, RuntimeWarning)
            error = member.attempt(obj)
        said = [str(each.message) for each in caught]
        faults += [f"{name}: {text}" for text in said if re.match(NEVER_AWAITED, text)]
        if error and (member.is_from_calls or isinstance(error, OwnershipError)):
            faults.append(f"{name} raised {error!r} on the calling thread")
        elif error:
            trial.unchecked[name] = f"raises {error!r} on the calling thread"
        if not isinstance(error, TimeoutError):  # Do not wait for it again on every thread.
            trial.tried.append(member)
        trial.baseline[name] = type(error)
    _report(obj, quality, faults)
    return trial


def _conclude(obj: object, quality: str, faults: list[str], trial: _Trial) -> dict[str, str]:
    """Fail for `faults`, or for a method that went unchecked. Returns all the unchecked ones."""
    __tracebackhide__ = True
    kind = type(obj)
    # pyllama's own tests cover the methods that pyllama defines, so its users need not.
    theirs = {name: why for name, why in trial.unchecked.items() if not is_pyllamas(kind, name)}
    listed = [f"{name} {why}" for name, why in theirs.items()]
    advice = "Say in `calls` how to call each of these methods, or name it in `ignore`:"
    if faults:
        _report(obj, quality, [*faults, *(f"not checked: {line}" for line in listed)])
    # Only sharing rests on the calls alone. Sending is also checked by where the parts end up.
    nothing_ran = quality == "shareable" and type(None) not in trial.baseline.values()
    if set(theirs.values()) - {_LEFT_ALONE, _STATIC} or (nothing_ran and not is_pyllamas(kind)):
        headline = f"cannot tell whether this {kind.__name__} is {quality}. "
        headline += advice if listed else "No method was called: name one in `calls`"
        raise AssertionError("\n  ".join([headline, *listed]))
    if listed:
        headline = f"not all of this {kind.__name__} was checked. {advice}"
        warnings.warn("\n  ".join([headline, *listed]), stacklevel=3)
    return trial.unchecked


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
            hint = (
                "; if that is for its arguments, name it in calls or ignore"
                if member.is_guess
                else ""
            )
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
