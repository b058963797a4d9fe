"""Structs that C returns by value and that own arrays, as `llama_batch` does.

    batch = lib.llama_batch_init(4, 0, 1)
    batch.token[4] = 5                      # IndexError
    tokens = batch.token
    lib.llama_batch_free(batch)
    tokens[0]                               # ClosedError, as is any use of `batch`

Freeing closes the struct at once. C frees the arrays only when the program has dropped the struct
and all that points into them, such as a NumPy array, so that none of those can crash.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from pyllama.checked.backend import Backend, memory_at, owned_arrays
from pyllama.checked.pointee import Owned, register
from pyllama.checked.views import Source, View, plain
from pyllama.errors import ClosedError


class _Allocation:
    """Has C free the arrays when the last reference to them goes, if the program asked for that."""

    def __init__(self, free: Callable[[], object]) -> None:
        self.free, self.is_wanted, self.addresses = free, True, list[int]()
        self.forget: Callable[[], object] = list
        # A finalizer can run at exit, when this module's globals are gone.
        self._table, self._getpid, self._pid = owned_arrays, os.getpid, os.getpid()

    def __del__(self) -> None:
        if not self.is_wanted and self._pid == self._getpid():
            for address in self.addresses:
                self._table.pop(address, None)
            self.forget()
            self.free()


class _Arrays(Source):
    """The arrays of one struct."""

    def __init__(self, backend: Backend, allocation: _Allocation) -> None:
        self._backend, self._allocation = backend, allocation
        self._sizes: dict[int, int] = {}
        self._views: dict[int | None, View] = {}

    def add(self, pointer: Any, count: int) -> None:
        backend = self._backend
        if address := backend.address(pointer):
            size = max(count, 0) * backend.item_size(backend.type_of(pointer))
            self._sizes[address] = owned_arrays[address] = size
            self._allocation.addresses.append(address)
            # What malloc left here would otherwise pass for counts and ids that the program set.
            if backend.is_numeric(backend.type_of(pointer)):
                memory_at(address, size)[:] = bytes(size)

    def follow(self, item: Any) -> Any:
        if isinstance(item, int | float):
            return item
        address = self._backend.address(item)
        if view := self._views.get(address):
            return view
        if address == 0:
            return self._backend.view(None, self._backend.type_of(item), self)
        if address not in self._sizes:  # The program has put an array of its own there.
            return item
        memory = memory_at(address, self._sizes[address], self._allocation)
        self._views[address] = self._backend.view(memory, self._backend.type_of(item), self)
        return self._views[address]

    def close(self, message: str) -> None:
        self.stale, self._allocation.is_wanted = message, False
        self._views.clear()  # They refer to this object, and the cycle would delay the freeing.


class OwnedStruct:
    """Stands in for the struct. `Backend.instance` adds a property for each field."""

    _struct: Any
    _arrays: _Arrays
    _assigned: dict[str, Any]

    def __plain__(self) -> Any:
        if self._arrays.stale:
            raise ClosedError(self._arrays.stale)
        return self._struct

    def __field__(self, name: str) -> Any:
        return self._arrays.follow(getattr(self.__plain__(), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__plain__(), name, plain(value))
        self._assigned[name] = value


def identity(backend: Backend, struct: Any) -> int:
    """The address by which a copy of a struct is known: that of its first array, or 0."""
    addresses = (backend.field_address(struct, name) for name in backend.pointer_fields(struct))
    return next(filter(None, addresses), 0)


def own(
    backend: Backend,
    struct: Any,
    kind: str,
    shared: bool,
    lengths: Mapping[str, int],
    free: Callable[[Any], object],
    by_address: dict[tuple[str, int | None], Owned],
) -> Any:
    """Take charge of a new struct. In `lengths`, `name[]` stands for each array in `name`."""
    original = backend.copy(struct)  # The program may point the fields elsewhere before it frees.
    arrays = _Arrays(backend, allocation := _Allocation(lambda: free(original)))
    for place, count in lengths.items():
        pointer = getattr(struct, field := place.removesuffix("[]"))
        for each in [pointer] if field == place else backend.items(pointer, lengths[field]):
            arrays.add(each, count)
    # The handle outlives the struct in `by_address`, so it lets go of the arrays when it closes.
    unclosed, message = [arrays], f"this {kind} was freed; make a new one"
    owned = Owned(kind, shared, lambda: unclosed.pop().close(message))
    key = kind, identity(backend, struct)
    by_address[key], allocation.forget = owned, lambda: by_address.pop(key, None)
    stand_in = backend.instance(OwnedStruct, struct)
    vars(stand_in).update(_struct=struct, _arrays=arrays, _assigned={})
    register(stand_in, owned)
    return stand_in
