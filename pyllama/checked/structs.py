"""Structs that C returns by value and whose fields point to arrays, as `llama_batch`'s do.

    batch = lib.llama_batch_init(4, 0, 1)
    batch.token[4] = 5                      # IndexError
    lib.llama_batch_free(batch)
    batch.token                             # ClosedError

The program gets a stand-in for the struct. Its fields are arrays that know their length, and it
keeps alive what is assigned to them.

Freeing closes the stand-in at once. C frees the arrays only when the program has dropped all that
points into them, such as a NumPy array or a copy of the struct, so that none of those can crash.
"""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyllama.checked.backend import Backend, memory_at, owned_arrays
from pyllama.checked.pointee import Owned, register
from pyllama.checked.views import Source, plain
from pyllama.errors import ClosedError


class _Allocation:
    """Has C free the arrays when the last reference to them goes, if the program asked for that."""

    def __init__(self) -> None:
        self.is_wanted = True
        self.sizes: dict[int, int] = {}
        self.steps: list[Callable[[], object]] = []
        # A finalizer can run at exit, when this module's globals are gone.
        self._table, self._getpid, self._pid = owned_arrays, os.getpid, os.getpid()

    def __del__(self) -> None:
        if not self.is_wanted and self._pid == self._getpid():
            for address in self.sizes:
                self._table.pop(address, None)
            for step in self.steps:
                step()


class Arrays(Source):
    """The arrays that one struct points to: C's, and those that the program has put there."""

    def __init__(self, backend: Backend, kept: Sequence[Any] = ()) -> None:
        """`kept` has the program's arrays that C itself has pointed the struct to."""
        self._backend, self._kept = backend, kept
        self.allocation: _Allocation | None = None
        self.fields: dict[str, Any] = {}  # what `follow` gave for each field
        self.is_as_made = True
        # A *place* is a field's name, or the address of an item in an array of pointers.
        self._address_in: dict[object, int] = {}
        self._assigned: dict[int, dict[object, Any]] = {}  # by address, and then by place
        self._arrays: dict[int, Any] = {}  # what `follow` has made, by address

    def assigned(self, place: object, value: Any) -> None:
        self.is_as_made = False
        self.fields.clear()
        if old := self._address_in.pop(place, 0):
            self._arrays.pop(old, None)
            del self._assigned[old][place]
            if not self._assigned[old]:
                del self._assigned[old]
        if address := self._backend.address(value):
            self._address_in[place] = address
            self._assigned.setdefault(address, {})[place] = value
            self._arrays.pop(address, None)

    def size_at(self, address: int) -> int | None:
        if self.allocation and address in self.allocation.sizes:
            return self.allocation.sizes[address]
        sizes = [self._backend.size(each) for each in self._programs_at(address)]
        return None if None in sizes else max(filter(None, sizes), default=0 if sizes else None)

    def _programs_at(self, address: int) -> list[Any]:
        kept = (each for each in self._kept if self._backend.address(each) == address)
        return [*kept, *self._assigned.get(address, {}).values()]

    def follow(self, item: Any) -> Any:
        backend = self._backend
        if isinstance(item, int | float) or (address := backend.address(item)) is None:
            return item
        if not address:
            return backend.field_array(None, backend.type_of(item), self)
        if address not in self._arrays:
            if (size := self.size_at(address)) is None:
                return item
            owners = self.allocation, self._programs_at(address)
            memory = memory_at(address, size, owners)
            self._arrays[address] = backend.field_array(memory, backend.type_of(item), self)
        return self._arrays[address]

    def close(self, message: str) -> None:
        assert self.allocation
        self.stale, self.allocation.is_wanted = message, False
        self._arrays.clear()  # They refer to this object, and the cycle would delay the freeing.
        self.fields.clear()


class StandIn:
    """`Backend.stand_in` makes a subclass that has a property for each field."""

    _struct: Any
    _arrays: Arrays

    def __plain__(self) -> Any:
        if self._arrays.stale:
            raise ClosedError(self._arrays.stale)
        return self._struct

    def __field__(self, name: str) -> Any:
        arrays = self._arrays
        if (value := arrays.fields.get(name)) is None:
            value = arrays.follow(getattr(self.__plain__(), name))
            if not isinstance(value, int | float):
                arrays.fields[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__plain__(), name, value := plain(value))
        if not isinstance(value, int):
            self._arrays.assigned(name, value)
        elif not self._arrays.allocation:  # It may be the length that its array was checked for.
            self._arrays.is_as_made = False


def sizes_in(backend: Backend, struct: Any) -> Callable[[int], int | None]:
    """Says how many bytes follow an address that is stored in a struct or in its stand-in."""
    others = backend.sizes_in(plain(struct))
    if not isinstance(struct, StandIn):
        return others
    own = struct._arrays.size_at  # noqa: SLF001
    return lambda address: others(address) if (size := own(address)) is None else size


def as_made(struct: Any) -> Any:
    """The struct behind a stand-in, if the program has changed only what its own arrays hold.

    For a struct that owns its arrays, it may also have set the numbers. Otherwise this is None.
    """
    is_as_made = isinstance(struct, StandIn) and struct._arrays.is_as_made  # noqa: SLF001
    return struct.__plain__() if is_as_made else None


def identity(backend: Backend, struct: Any) -> int:
    """The address by which a copy of a struct is known: that of its first array, or 0."""
    struct = plain(struct)
    addresses = (backend.field_address(struct, name) for name in backend.pointer_fields(struct))
    return next(filter(None, addresses), 0)


def borrow(backend: Backend, struct: Any, *kept: Any) -> Any:
    """A stand-in for a struct that C has pointed at the program's arrays."""
    for array in kept:
        backend.keep_for_copies(array, struct)
    return backend.stand_in(StandIn, struct, Arrays(backend, kept))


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
    arrays, key = Arrays(backend), (kind, identity(backend, struct))
    arrays.allocation = allocation = _Allocation()
    for place, count in lengths.items():
        if pointer := getattr(struct, field := place.removesuffix("[]")):
            _add_arrays(backend, allocation, pointer, count, lengths[field] * (field != place))
    owned_arrays.update(allocation.sizes)
    for field in backend.pointer_fields(struct):
        backend.keep_for_copies(plain(arrays.follow(getattr(struct, field))), None)
    # The program may point the fields elsewhere, so C is given the struct as it made it.
    original = backend.copy(struct)
    allocation.steps += lambda: by_address.pop(key, None), lambda: free(original)
    # The handle outlives the struct in `by_address`, so it lets go of the arrays when it closes.
    unclosed, message = [arrays], f"this {kind} was freed; make a new one"
    by_address[key] = owned = Owned(kind, shared, lambda: unclosed.pop().close(message))
    register(stand_in := backend.stand_in(StandIn, struct, arrays), owned)
    return stand_in


def _add_arrays(
    backend: Backend, allocation: _Allocation, pointer: Any, count: int, n_rows: int
) -> None:
    """Record the array of `count` items at `pointer`, or with `n_rows` those that it points to."""
    addresses, pointer_type = [backend.address(pointer) or 0], backend.type_of(pointer)
    if n_rows:
        table = memory_at(addresses[0], n_rows * backend.item_size(pointer_type))
        addresses = list(filter(None, table.cast("P").tolist()))
        pointer_type, saved = backend.type_of(pointer[0]), table.tobytes()
        allocation.steps.append(lambda: table.__setitem__(slice(None), saved))
    size = max(count, 0) * backend.item_size(pointer_type)
    allocation.sizes.update(dict.fromkeys(addresses, size))
    # What malloc left there would pass for counts and ids that the program has set. Zeroing all of
    # a huge array would make the system commit its memory, so only the start is cleared.
    for address in addresses if backend.is_numeric(pointer_type) else ():
        ctypes.memset(address, 0, min(size, 2**22 // len(addresses), 2**10 if n_rows else size))
