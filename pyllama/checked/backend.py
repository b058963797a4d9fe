"""What the checks need from CFFI or ctypes, and the access to memory that both share."""

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from pyllama.checked.views import Source, View

_AllMemory = ctypes.c_char * sys.maxsize

# The size of each array in a struct that the checked API owns (see structs.py), by its address.
owned_arrays: dict[int, int] = {}


def memory_at(address: int, size: int, owner: object = None) -> memoryview:
    """The bytes at an address. `owner` lives for as long as anything refers to them."""
    window = _AllMemory.from_address(address)
    vars(window)["owner"] = owner
    return memoryview(window).cast("B")[:size]


class Backend(Protocol):
    """A *type* here is the back end's own object for a C type."""

    def address(self, pointer: Any) -> int | None:
        """The pointer's address: 0 for a null pointer, and None for what is not a pointer."""

    def copy(self, pointer: Any) -> Any:
        """A new pointer with the same type and address, or a new struct with the same fields."""

    def bare(self, value: Any) -> Any:
        """A copy of a pointer or a struct, or a pointer to an array that keeps the array alive."""

    def scalar(self, value: Any) -> Any:
        """The Python number in one of the back end's own, such as a `c_int`, or else `value`."""

    def struct_name(self, pointer: Any) -> str:
        """The name of the struct that a pointer points to."""

    def items(self, array: Any, count: int) -> Sequence[Any]:
        """The first `count` items behind a pointer, or none if it is null."""

    def text(self, pointer: Any, /) -> bytes:
        """The bytes of a C string."""

    def parameter_type(self, function: Any, position: int) -> Any: ...

    def type_named(self, name: str) -> Any:
        """The type of a pointer to the typedef or the scalar `name`."""

    def type_of(self, pointer: Any, /) -> Any: ...

    def item_size(self, pointer_type: Any) -> int: ...

    def is_numeric(self, pointer_type: Any) -> bool:
        """Whether it points to integers or floats."""

    def exact_length(self, pointer_type: Any) -> Callable[[Any], int]:
        """A quick function for the usual argument, a writable C array of just the right type.

        It gives the length of such an array, and -1 for anything else.
        """

    def origin(self, value: Any) -> Any:
        """The NumPy array that a pointer was made from, if the back end knows, or else `value`."""

    def convert(self, value: Any, pointer_type: Any) -> Any | None:
        """`value` as C can be given it, if it is one of the back end's own objects.

        Returns None for any other, and raises `TypeError` if its items have another type.
        """

    def from_list(self, items: Sequence[Any], pointer_type: Any) -> Any: ...

    def from_memory(self, memory: memoryview, pointer_type: Any) -> Any:
        """An array on these bytes, which keeps them alive."""

    def size(self, pointer: Any) -> int | None:
        """How many bytes there are behind a pointer or an array, if that is known."""

    def is_read_only(self, pointer: Any) -> bool: ...

    def struct(self, value: Any, struct_type: Any) -> Any:
        """`value` as a struct, where the back end also takes a list or a dict for one."""

    def field_address(self, struct: Any, field: str) -> int: ...

    def sizes_in(self, struct: Any) -> Callable[[int], int | None]:
        """A function like `size`, for the addresses that are stored in a struct."""

    def pointer_fields(self, struct: Any) -> list[str]: ...

    def referents(self, argument: Any) -> dict[Hashable, object]:
        """What must stay alive while C uses an argument. The keys tell duplicates."""

    def callback(self, value: Any, pointer_type: Any) -> Any:
        """`value` as a function pointer whose exceptions reach the caller (see callbacks.py).

        It may also be a Python function, or a checked one, of which C gets the function inside.
        """

    def view(self, memory: memoryview | None, pointer_type: Any, source: Source) -> View:
        """A `View` of these bytes, or a null one."""

    def field_array(self, memory: memoryview | None, pointer_type: Any, source: Source) -> Any:
        """The same for a struct's field. It may be any array that checks its bounds."""

    def keep_for_copies(self, array: Any, struct: Any) -> None:
        """Let copies of a stand-in's `struct` keep this array alive, as the stand-in does."""

    def stand_in(self, base: type, struct: Any, arrays: Source) -> Any:
        """An object of a subclass of `base`, with a property for each field of `struct`."""
