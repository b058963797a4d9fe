"""Keeping an error for a reader on another thread.

A traceback holds its frames, and they hold whatever keeps the error. That cycle would keep a
dropped session or engine in memory, so an error that is kept has no traceback.
"""

import copy
import traceback


def for_reader(error: BaseException) -> BaseException:
    """The error without its frames, and as nothing that could pass for an end or a cancellation."""
    if error.__traceback__:
        error.add_note("".join(["Raised at:\n", *traceback.format_tb(error.__traceback__)]))
    link = error.with_traceback(None)
    while (earlier := link.__cause__ or link.__context__) and earlier.__traceback__:
        link = earlier.with_traceback(None)
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapper = RuntimeError(f"a callback raised {error!r}")
    wrapper.__cause__ = error
    return wrapper


def twin_of(error: BaseException) -> BaseException:
    """A copy that gains no traceback when the error is raised; or itself, failing that."""
    try:
        twin = copy.copy(error)
    except Exception:  # its constructor does not take its args
        return error
    twin.args, twin.__cause__ = error.args, error.__cause__
    return twin
