"""Rust's Send and Sync for Python objects. Knows nothing of llama.cpp.

- `ThreadBound` belongs to one thread at a time, and moves by `send()` or through a `Mutex`.
- `Handle` is a `ThreadBound` that owns a pointer; its `@borrows` methods are given the pointer.
- `SharedHandle` owns a pointer that all threads may use at once, in its `@reads` methods.
"""

from pyllama.ownership.bound import Parcel, ThreadBound
from pyllama.ownership.handle import Handle, Part, borrow_all, borrows
from pyllama.ownership.mutex import Mutex
from pyllama.ownership.owner import Unique
from pyllama.ownership.resource import live_resources
from pyllama.ownership.shared import SharedHandle, reads

__all__ = [
    "Handle",
    "Mutex",
    "Parcel",
    "Part",
    "SharedHandle",
    "ThreadBound",
    "Unique",
    "borrow_all",
    "borrows",
    "live_resources",
    "reads",
]
