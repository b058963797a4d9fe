"""Send + Sync: a pointer that any thread may use at any time."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from pyllama._support.block import block
from pyllama.errors import ClosedError
from pyllama.ownership.owner import Ownership, Unique
from pyllama.ownership.resource import Pointer, Reference, Resource
from pyllama.ownership.wrappers import check_wrapper

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Reader = TypeVar("Reader", bound="SharedHandle[Any]")


class SharedHandle(Unique, Generic[Pointer]):
    """Owns `pointer`, and calls `free(pointer)` when the last handle, call or dependent is gone.

    The handles in `depends_on` keep their memory until then, even if they are closed.
    """

    __reference__: Reference[Pointer]

    def __init__(
        self,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        depends_on: Iterable["SharedHandle[Any]"] = (),
    ) -> None:
        self.__reference__ = Reference(new_resource(self, pointer, free, depends_on, shared_parent))

    def _check_open(self) -> None:
        """Raise if this handle is closed. A method that reads only Python data needs no more."""
        if not self.__reference__.held:
            raise _closed_error(self)

    def share(self) -> Self:
        """Another handle on the same native object, to be closed separately."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), __reference__=_new_reference(self))
        return clone

    @block
    def pointer(self) -> Generator[Any, None, None]:
        """Borrow the raw pointer. It is valid until the block ends, whoever closes the handle."""
        resource, borrow = self.__reference__.resource, object()
        try:
            # The order matters. If we checked first, another thread could close the handle and
            # free the pointer before the borrow was added. As it is, either that thread sees the
            # borrow and leaves the free to us, or we see that the handle is closed.
            resource.references.add(borrow)
            self._check_open()
            yield resource.pointer
        finally:
            try:
                resource.release(borrow)
            except BaseException:  # A signal handler raised halfway, so finish the release.
                resource.release(borrow)
                raise

    @property
    def closed(self) -> bool:
        return not self.__reference__.held

    def close(self) -> None:
        """Close this handle. Calls in flight finish first, and dependents work on."""
        self.__reference__.release()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _closed_error(handle: object) -> ClosedError:
    return ClosedError(f"this {type(handle).__name__} is closed; make a new one")


def _new_reference(handle: SharedHandle[Pointer]) -> Reference[Pointer]:
    if reference := handle.__reference__.clone():
        return reference
    raise _closed_error(handle)


def shared_parent(parent: object) -> Reference[Any]:
    """A reference to an item of `depends_on`, which must be an open `SharedHandle`."""
    if isinstance(parent, SharedHandle):
        return _new_reference(parent)
    name = type(parent).__name__
    if record_of_handle(parent):
        raise TypeError(
            f"a SharedHandle cannot depend on a {name}, since all threads would reach that "
            "thread-bound handle through it; derive the dependent from Handle"
        )
    raise TypeError(f"depends_on takes a Handle or a SharedHandle, not {name}")


def record_of_handle(candidate: object) -> Ownership | None:
    """The record of a `Handle` or of a `Part` of one. It is None for anything else."""
    record = getattr(candidate, "__ownership__", None)
    return record if isinstance(record, Ownership) and record.resource else None


def new_resource(
    handle: object,
    pointer: Pointer,
    free: Callable[[Pointer], object],
    depends_on: Iterable[object],
    refer_to: Callable[[object], Reference[Any]],
) -> Resource[Pointer]:
    """Take charge of `pointer`. If `refer_to` refuses a parent, free the pointer and raise."""
    try:
        parents = [refer_to(parent) for parent in depends_on]
    except BaseException:
        free(pointer)
        raise
    return Resource(type(handle).__name__, pointer, free, parents)


def reads(
    method: Callable[Concatenate[Reader, Any, Arguments], Returned],
) -> Callable[Concatenate[Reader, Arguments], Returned]:
    """Give a `SharedHandle`'s method the pointer, after `self`, and keep it valid for the call."""

    def call(self: Reader, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        # This repeats `SharedHandle.pointer`, whose `with` block costs more than most C calls.
        resource, borrow = self.__reference__.resource, object()
        try:
            resource.references.add(borrow)
            self._check_open()
            return method(self, resource.pointer, *args, **kwargs)
        finally:
            try:
                resource.release(borrow)
            except BaseException:
                resource.release(borrow)
                raise

    return check_wrapper(method, call, hide_pointer=True)
