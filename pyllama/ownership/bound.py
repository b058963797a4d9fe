"""Send, but not Sync: an object that belongs to one thread at a time."""

import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, Generic, Self, TypeVar

from pyllama._support.block import holding
from pyllama.errors import MovedError
from pyllama.ownership.owner import Owner, Ownership, Unique, fork_error, reclaim_lock, this_thread
from pyllama.ownership.wrappers import check_wrapper, is_check_wrapper

Content = TypeVar("Content")

# The special methods that count as public, and so get the owner check.
_PROTOCOLS = {"__call__", "__len__", "__contains__", "__getitem__", "__setitem__", "__delitem__"}
_PROTOCOLS |= {"__iter__", "__next__", "__reversed__", "__aiter__", "__anext__"}
_PROTOCOLS |= {"__enter__", "__aenter__"}
_ANY_THREAD = {"reclaim", "closed"}


def is_public(name: str) -> bool:
    return not name.startswith("_") or name in _PROTOCOLS


def _checked(method: Any) -> Any:
    """Put the owner check before a method or a property.

    Returns `method` itself if it has a check already, or is some other kind of attribute.
    """
    if isinstance(method, property):
        before = method.fget, method.fset, method.fdel
        get, set_, delete = after = _checked_getter(before[0]), *map(_checked, before[1:])
        return method if after == before else method.getter(get).setter(set_).deleter(delete)
    if not isinstance(method, FunctionType) or is_check_wrapper(method):
        return method
    closes = method.__name__ == "close"

    def call(self: "OwnerChecked", /, *args: object, **kwargs: object) -> object:
        ownership = self.__ownership__
        # If the caller is not the owner, the owner may close the object between any two of these
        # lines. A second read could then give None just after the test for None, so read it once.
        owner = ownership.owner
        if owner is not this_thread.owner:
            # close() does nothing on an object that is closed, or that a forked child inherited.
            if closes and (owner is None or owner.pid != this_thread.owner.pid):
                return None
            raise ownership.access_error()
        return method(self, *args, **kwargs)

    return check_wrapper(method, call, hide_pointer=False)


def _checked_getter(getter: Any) -> Any:
    """`_checked` for a property's getter. With no arguments to pass on, it costs half as much."""
    if not isinstance(getter, FunctionType) or is_check_wrapper(getter):
        return getter

    def get(self: "OwnerChecked") -> object:
        if self.__ownership__.owner is not this_thread.owner:
            raise self.__ownership__.access_error()
        return getter(self)

    return check_wrapper(getter, get, hide_pointer=False)


class OwnerChecked(Unique):
    """Puts the owner check before every public method and property of every subclass."""

    __ownership__: Ownership

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in set(filter(is_public, dir(cls))) - _ANY_THREAD:
            member = inspect.getattr_static(cls, name)
            # An inherited member that has its check already must stay where it is. A copy in this
            # class would come first in a subclass's MRO, and hide another base's override.
            if (checked := _checked(member)) is not member:
                setattr(cls, name, checked)


class ThreadBound(OwnerChecked):
    """Belongs to the thread that made it. Any other that calls it gets `WrongThreadError`.

    Derive from it and `adopt` the parts: they are then sent, locked and closed as one.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        # The record is made here because a subclass's __init__ might not call ours.
        self.__ownership__ = Ownership(cls.__name__)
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
                # Suppose that `owner` stands for a parcel. Just after we read it, another thread
                # receives the object and drops the parcel. `owner` is now gone, but the object has
                # a living owner, whom we must not rob. So we read `ownership.owner` once more.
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
        # An object that was sent away inside the block is for its next owner to close.
        if self.__ownership__.owner is this_thread.owner:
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
        except BaseException:
            # A signal handler raised, so the caller never gets the parcel and keeps the object.
            ownership.move(this_thread.owner)
            raise

    def receive(self) -> Content:
        """Make the calling thread the owner, and return the object. Works once."""
        if self._owner.pid != this_thread.owner.pid:
            raise fork_error(self._name)
        try:
            # Two threads that receive at once can both read the content. But `del` is atomic, so
            # the second to reach it finds the list empty, and only the first becomes the owner.
            content = self._content[0]
            del self._content[0]
        except IndexError:
            raise MovedError(
                f"this parcel's {self._name} was already received; its owner can send() it again"
            ) from None
        try:
            ownership_of(content).move(this_thread.owner)
        except BaseException:
            # A signal handler raised, so the caller never gets the object. Put it back into the
            # parcel, where it can be received again.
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
        f"expected a ThreadBound object, not {name}; "
        "what all threads may share needs no owner, and a part moves with its holder"
    )


def ownership_of(candidate: object) -> Ownership:
    return bound_of(candidate).__ownership__
