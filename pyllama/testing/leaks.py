"""Counting native objects."""

import contextlib
import gc
import time
from collections import Counter
from collections.abc import Iterator

from pyllama.ownership.resource import unfreed


@contextlib.contextmanager
def assert_no_leaks(timeout: float = 2.0) -> Iterator[None]:
    """Assert that each native object made in the block, by any thread, is freed by its end.

    Garbage is collected first, and other threads get `timeout` seconds to let go.
    """
    # Compare the objects and not their counts, or freeing an older object would hide a leak.
    before = unfreed.copy()
    yield
    deadline = time.monotonic() + timeout
    while unfreed.copy() - before:
        gc.collect()
        if leaked := Counter(resource.kind for resource in unfreed.copy() - before):
            if time.monotonic() >= deadline:
                listed = ", ".join(f"{count} {kind}" for kind, count in sorted(leaked.items()))
                raise AssertionError(f"neither closed nor dropped: {listed}")
            time.sleep(0.01)
