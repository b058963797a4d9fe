"""Send + Sync: a pointer that any thread may use at any time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from pyllama.errors import ClosedError
from pyllama.ownership.guarded import guarded_like
from pyllama.ownership.owner import Unique
from pyllama.ownership.resource import Claim, Pointer, Resource

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Reader = TypeVar("Reader", bound="SharedHandle[Any]")


class SharedHandle(Unique, Generic[Pointer]):
    """Owns `pointer`, and calls `free(pointer)` when the last handle, call or dependent is gone.

    The handles in `depends_on` keep their memory until then, even if they are closed.
    """

    _claim: Claim[Pointer]

    def __init__(
        self,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        depends_on: Iterable["SharedHandle[Any]"] = (),
    ) -> None:
        self._claim = Claim(new_resource(self, pointer, free, depends_on))

    def _another_claim(self) -> Claim[Pointer]:
        claim = self._claim.another()
        if claim is None:
            raise self._closed_error()
        return claim

    def _check_open(self) -> None:
        """Enough for a method that reads only Python data."""
        if not self._claim.held:
            raise self._closed_error()

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"this {type(self).__name__} is closed; make a new one")

    def share(self) -> Self:
        """Another handle on the same native object, to be closed separately."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _claim=self._another_claim())
        return twin

    @contextlib.contextmanager
    def pointer(self) -> Iterator[Any]:
        """Lend the raw pointer. It stays valid until the block ends, whoever closes the handle."""
        claim = self._another_claim()
        try:
            yield self._lent(claim.resource.pointer)
        finally:
            claim.release()

    def _lent(self, pointer: Pointer) -> object:
        """What `pointer()` gives, for a subclass whose own pointer wraps the raw one."""
        return pointer

    @property
    def closed(self) -> bool:
        return not self._claim.held

    def close(self) -> None:
        """Close this handle. Calls in flight finish first, and dependents work on."""
        self._claim.release()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def new_resource(
    handle: object,
    pointer: Pointer,
    free: Callable[[Pointer], object],
    depends_on: Iterable[SharedHandle[Any]],
) -> Resource[Pointer]:
    try:
        parents = [parent._another_claim() for parent in depends_on]
    except BaseException:
        free(pointer)
        raise
    return Resource(type(handle).__name__, pointer, free, parents)


def reads(
    method: Callable[Concatenate[Reader, Any, Arguments], Returned],
) -> Callable[Concatenate[Reader, Arguments], Returned]:
    """Give a `SharedHandle`'s method the pointer, after `self`, and keep it valid for the call."""

    def call(self: Reader, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        claim = self._another_claim()
        try:
            return method(self, claim.resource.pointer, *args, **kwargs)
        finally:
            claim.release()

    return guarded_like(method, call, hide_pointer=True)
