"""What an engine asks of a store."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class Store(Protocol):
    """A cache of bytes, named by any text, that several threads may call at once.

    It may forget an entry at any time. When it fails it raises, without a long wait.
    """

    def get(self, key: str) -> bytes | None:
        """Return the whole of what was last put under `key`, or None."""

    def put(self, key: str, data: bytes) -> None:
        """Replace the entry in one step: a reader gets the old bytes or the new."""

    def delete(self, key: str) -> None:
        """Forget the entry, if there is one."""
