"""How all stores name, measure and check an entry."""

import hashlib


def entry_name(key: str) -> str:
    """The key's SHA-256, which is safe as a file name and as a Redis key.

    The entries of earlier releases are found by this name, so it must never change.
    """
    if not isinstance(key, str):
        raise TypeError(f"a key must be a str, not {type(key).__name__}")
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()


def counted_size(size: int) -> int:
    """An entry's share of `max_bytes`. It is at least 1, so that empty entries are bounded too."""
    return max(size, 1)


def check_data(data: bytes, max_bytes: int | None = None) -> None:
    if not isinstance(data, bytes):
        raise TypeError(f"data must be bytes, not {type(data).__name__}")
    if max_bytes is not None and len(data) > max_bytes:
        raise ValueError(
            f"an entry of {len(data):,} bytes is larger than the whole store; "
            f"raise its max_bytes, which is {max_bytes:,}"
        )


def check_max_bytes(max_bytes: int) -> None:
    if not isinstance(max_bytes, int) or isinstance(max_bytes, bool):
        raise TypeError(f"max_bytes must be an int, not {type(max_bytes).__name__}")
    if max_bytes < 1:
        raise ValueError(f"max_bytes must be at least 1, not {max_bytes}")
