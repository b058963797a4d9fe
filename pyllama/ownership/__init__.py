"""Rust's Send and Sync for Python objects. This package knows nothing of llama.cpp.

- `ThreadBound` belongs to one thread at a time, and moves by `send()` or through a `Mutex`.
- `Handle` is a `ThreadBound` that owns a pointer; its `@borrows` methods are given the pointer.
  It may depend on other handles, as a statement does on its connection.
- `SharedHandle` owns a pointer that all threads may use at once, in its `@reads` methods.

The code has to stay correct wherever a Ctrl-C lands. Python runs a signal handler at the start of
a function, after a call into C, and at the end of a loop's body, and the handler may raise
`KeyboardInterrupt` there. Two idioms follow from that:

- A value is taken out of a container by a subscript and a `del`, never by `pop()`. An exception
  could land after `pop()` had removed the value and before it was stored, and the value would be
  lost. No handler runs between a subscript and a `del`.
- Cleanup that is written in Python can be interrupted halfway. So it is safe to repeat, and an
  `except BaseException` runs it a second time before it lets the exception go on.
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
