"""GNU OpenMP and fork(), for a ctypes module, which has none of pyllama's C++ to see to that.

A forked child would wait for ever for the workers that only its parent has. So they are ended
before each fork, and OpenMP starts new ones when they are next needed.
"""

import contextlib
import ctypes
import functools
import os

from pyllama._support.system.fork import at_fork

_PAUSE_SOFT = 1  # omp_pause_soft


@functools.cache
def end_workers_before_each_fork() -> None:
    at_fork(before=_end_workers)


def _end_workers() -> None:
    with contextlib.suppress(OSError, AttributeError):  # It is not loaded, or is too old.
        runtime = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        # LLVM's runtime may go by that name. It survives a fork, and its pause affects all threads.
        if not hasattr(runtime, "__kmpc_fork_call"):
            runtime.omp_pause_resource_all(_PAUSE_SOFT)
