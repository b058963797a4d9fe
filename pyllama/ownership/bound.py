"""Send, but not Sync: an object that belongs to one thread at a time."""

import inspect
import weakref
from types import FunctionType
from typing import Any, Generic, Self, TypeVar

from pyllama.errors import MovedError
from pyllama.ownership import bond as bonds
from pyllama.ownership.bond import Bond
from pyllama.ownership.guarded import guarded_like, is_guarded
from pyllama.ownership.owner import Owner, Unique, fork_error, here

Bound = TypeVar("Bound", bound="ThreadBound")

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
        bond = self._bond
        if bond.owner is not here.owner:
            if closes and (bond.owner is None or bond.owner.pid != here.owner.pid):
                return None
            raise bond.refusal()
        return method(self, *args, **kwargs)

    return guarded_like(method, call, hide_pointer=False)


def _checked_getter(getter: Any) -> Any:
    """The same check, at half the cost for having no arguments to pass on."""
    if not isinstance(getter, FunctionType) or is_guarded(getter):
        return getter

    def get(self: "Checked") -> object:
        if self._bond.owner is not here.owner:
            raise self._bond.refusal()
        return getter(self)

    return guarded_like(getter, get, hide_pointer=False)


class Checked(Unique):
    """Puts the owner check before every public method and property of every subclass."""

    _bond: Bond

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
        self._bond = Bond(cls.__name__)  # here, so that no __init__ can forget it
        return self

    def adopt(self, part: Bound) -> Bound:
        """Make `part` move and close with this object, and return it."""
        bond = bond_of(part)
        bond.check_free_to_move()
        if self._bond in bond.family():
            raise ValueError(f"a {bond.name} cannot be a part of itself or of its own parts")
        bond.holder = weakref.ref(self._bond)  # weak, so that dropping the holder frees at once
        self._bond.parts = [*(kept for kept in self._bond.parts if not kept.closed), part]
        return part

    def send(self) -> "Parcel[Self]":
        """Give this object up. The thread that calls `receive()` on the parcel owns it next."""
        return Parcel(self)

    def reclaim(self) -> Self:
        """Take over from an owner that is gone: an ended thread, or a dropped parcel or mutex."""
        bond, caller = self._bond, here.owner
        with bonds.taking:
            owner = bond.owner
            if owner is not caller:
                gone = owner is not None and not owner.alive and owner.pid == caller.pid
                # Read again: the owner may have handed the object on just before it went.
                if not gone or bond.owner is not owner:
                    raise bond.refusal()
                bond.check_not_a_part()
                bond.move(caller)
        return self

    @property
    def closed(self) -> bool:
        return self._bond.owner is None

    def close(self) -> None:
        """Close the parts, last first, and then this object. Closing twice does nothing."""
        bond = self._bond
        bond.check_idle()
        while bond.parts:
            bond.parts[-1].close()
            bond.parts.pop()
        bond.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bond.owner is here.owner:  # otherwise it was sent on, and is not ours to close
            self.close()


class Parcel(Unique, Generic[Bound]):
    """An object in transit between threads."""

    def __init__(self, content: Bound) -> None:
        bond = bond_of(content)
        bond.check_free_to_move()
        self._name = bond.name
        self._owner = Owner(self, "a parcel by send(), and is no use until receive()")
        self._content = [content]
        bond.move(self._owner)

    def receive(self) -> Bound:
        """Make the calling thread the owner, and return the object. Works once."""
        if self._owner.pid != here.owner.pid:
            raise fork_error(self._name)
        try:
            content = self._content.pop()  # atomic: of two receivers, one gets it
        except IndexError:
            raise MovedError(
                f"this parcel's {self._name} was already received; its owner can send() it again"
            ) from None
        content._bond.move(here.owner)
        return content


def bond_of(candidate: object) -> Bond:
    if not isinstance(candidate, ThreadBound):
        raise TypeError(
            f"expected a ThreadBound object, not a {type(candidate).__name__}; "
            "what all threads may share needs no owner, and a part moves with its holder"
        )
    return candidate._bond
