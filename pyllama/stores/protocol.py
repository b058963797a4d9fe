"""What an engine asks of a store."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class Store(Protocol):
    """A cache of bytes under keys that may be any text. Several threads may call it at once.

    A store may forget an entry at any time. A call that fails must raise without a long wait.

    It may also have a method `touch(key) -> bool`, which counts as a use of the entry and tells
    whether it is there. An engine then keeps a prefix from being forgotten while it builds on it.
    """

    def get(self, key: str) -> bytes | None:
        """Return the whole of what was last put under `key`, or None."""

    def put(self, key: str, data: bytes) -> None:
        """Replace the entry in one step: a reader gets the old bytes or the new."""

    def delete(self, key: str) -> None:
        """Forget the entry, if there is one."""
