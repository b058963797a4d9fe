"""Send, but not Sync: an object that belongs to one thread at a time."""

import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, Generic, Self, TypeVar

from pyllama._support.block import holding
from pyllama.errors import MovedError
from pyllama.ownership.guarded import guarded_like, is_guarded
from pyllama.ownership.owner import Owner, Unique, fork_error, this_thread
from pyllama.ownership.record import Ownership, reclaim_lock

Content = TypeVar("Content")

_PROTOCOLS = {f"__{name}__" for name in ("call", "len", "contains", "reversed")}
_PROTOCOLS |= {f"__{a}{name}__" for a in ("", "a") for name in ("iter", "next", "enter")}
_PROTOCOLS |= {f"__{verb}item__" for verb in ("get", "set", "del")}
_ANY_THREAD = {"reclaim", "closed"}


def is_public(name: str) -> bool:
    return not name.startswith("_") or name in _PROTOCOLS


def _checked(method: Any) -> Any:
    """The method or property behind the owner check; itself if it has one, or can have none."""
    if isinstance(method, property):
        before = method.fget, method.fset, method.fdel
        get, set_, delete = after = _checked_getter(before[0]), *map(_checked, before[1:])
        return method if after == before else method.getter(get).setter(set_).deleter(delete)
    if not isinstance(method, FunctionType) or is_guarded(method):
        return method
    closes = method.__name__ == "close"

    def call(self: "Checked", /, *args: object, **kwargs: object) -> object:
        ownership = self.__ownership__
        owner = ownership.owner  # read once, as its owner may close it meanwhile
        if owner is not this_thread.owner:
            if closes and (owner is None or owner.pid != this_thread.owner.pid):
                return None
            raise ownership.access_error()
        return method(self, *args, **kwargs)

    return guarded_like(method, call, hide_pointer=False)


def _checked_getter(getter: Any) -> Any:
    """The same check, at half the cost for having no arguments to pass on."""
    if not isinstance(getter, FunctionType) or is_guarded(getter):
        return getter

    def get(self: "Checked") -> object:
        if self.__ownership__.owner is not this_thread.owner:
            raise self.__ownership__.access_error()
        return getter(self)

    return guarded_like(getter, get, hide_pointer=False)


class Checked(Unique):
    """Puts the owner check before every public method and property of every subclass."""

    __ownership__: Ownership

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in set(filter(is_public, dir(cls))) - _ANY_THREAD:
            member = inspect.getattr_static(cls, name)
            # Only if changed: a copy of what is inherited would hide a sibling class's override.
            if (checked := _checked(member)) is not member:
                setattr(cls, name, checked)


class ThreadBound(Checked):
    """Belongs to the thread that made it. Any other that calls it gets `WrongThreadError`.

    Derive from it and `adopt` the parts: they are then sent, locked and closed as one.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        self.__ownership__ = Ownership(cls.__name__)  # here, so that no __init__ can forget it
        return self

    def adopt(self, part: Content) -> Content:
        """Make `part` move and close with this object, and return it."""
        holder, ownership = self.__ownership__, ownership_of(part)
        ownership.check_free_to_move()
        if holder in ownership.with_parts():
            raise ValueError(f"a {ownership.name} cannot be a part of itself or of its own parts")
        ownership.holder = weakref.ref(holder)  # weak, so that dropping the holder frees at once
        holder.parts = [*(kept for kept in holder.parts if not kept.closed), bound_of(part)]
        return part

    def send(self) -> "Parcel[Self]":
        """Give this object up. The thread that calls `receive()` on the parcel owns it next."""
        return Parcel(self)

    def reclaim(self) -> Self:
        """Take over from an owner that is gone: an ended thread, or a dropped parcel or mutex."""
        ownership, caller = self.__ownership__, this_thread.owner
        with holding(reclaim_lock.get()):
            owner = ownership.owner
            if owner is not caller:
                gone = owner is not None and not owner.alive and owner.pid == caller.pid
                # Read again: the owner may have handed the object on just before it went.
                if not gone or ownership.owner is not owner:
                    raise ownership.access_error()
                ownership.check_not_a_part()
                ownership.move(caller)
        return self

    @property
    def closed(self) -> bool:
        return self.__ownership__.owner is None

    def close(self) -> None:
        """Close the parts, last first, and then this object. Closing twice does nothing."""
        ownership = self.__ownership__
        ownership.check_idle()
        while ownership.parts:
            ownership.parts[-1].close()
            ownership.parts.pop()
        ownership.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.__ownership__.owner is this_thread.owner:  # or it was sent on, and is not ours
            self.close()


class Parcel(Unique, Generic[Content]):
    """An object in transit between threads."""

    def __init__(self, content: Content) -> None:
        ownership = ownership_of(content)
        ownership.check_free_to_move()
        self._name = ownership.name
        self._owner = Owner(self, "a parcel by send(), and is no use until receive()")
        self._content = [content]
        try:
            ownership.move(self._owner)
        except BaseException:  # a signal handler raised, and no one will have this parcel
            ownership.move(this_thread.owner)
            raise

    def receive(self) -> Content:
        """Make the calling thread the owner, and return the object. Works once."""
        if self._owner.pid != this_thread.owner.pid:
            raise fork_error(self._name)
        try:
            content = self._content[0]  # not pop(), after which a KeyboardInterrupt could land
            del self._content[0]  # atomic: of two receivers, one gets past this
        except IndexError:
            raise MovedError(
                f"this parcel's {self._name} was already received; its owner can send() it again"
            ) from None
        try:
            ownership_of(content).move(this_thread.owner)
        except BaseException:  # a signal handler raised, so it can be received again
            ownership_of(content).move(self._owner)
            self._content.append(content)
            raise
        return content


# Some objects cannot derive from `ThreadBound`, such as those of another library. To let them be
# sent, adopted or put into a mutex, add a function here that returns the `ThreadBound` which moves
# in such an object's place, or None for an object that the function does not know.
resolvers: list[Callable[[object], ThreadBound | None]] = []


def bound_of(candidate: object) -> ThreadBound:
    """Return `candidate` if it is a `ThreadBound`, or else the one that `resolvers` find for it."""
    if isinstance(candidate, ThreadBound):
        return candidate
    for resolve in resolvers:
        if (bound := resolve(candidate)) is not None:
            return bound
    raise not_thread_bound_error(type(candidate).__name__)


def not_thread_bound_error(name: str) -> TypeError:
    return TypeError(
        f"expected a ThreadBound object, not a {name}; "
        "what all threads may share needs no owner, and a part moves with its holder"
    )


def ownership_of(candidate: object) -> Ownership:
    return bound_of(candidate).__ownership__
