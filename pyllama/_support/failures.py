"""Keeping an error for a reader on another thread.

A traceback holds its frames, and they hold whatever keeps the error. That cycle would keep a
dropped session or engine in memory, so an error that is kept has no traceback.

The error may be of a user's class, which can refuse assignment, copying or `repr`. So only
`BaseException`'s own methods touch it.
"""

import copy
import traceback

_assign = BaseException.__setattr__


def detached(error: BaseException) -> BaseException:
    """The error and those that led to it without their frames, which a note lists instead."""
    if error.__traceback__:
        note = "".join(["Raised at:\n", *traceback.format_tb(error.__traceback__)])
        notes = vars(error).get("__notes__")
        vars(error)["__notes__"] = [*notes, note] if isinstance(notes, list) else [note]
    links = [error]
    while links:
        link = BaseException.with_traceback(links.pop(), None)
        earlier = link.__cause__, link.__context__
        links += [each for each in earlier if each is not None and each.__traceback__]
    return error


def for_reader(error: BaseException) -> BaseException:
    """The detached error, as nothing that could pass for an end or a cancellation."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return detached(error)
    wrapper = RuntimeError(f"a callback raised {type(error).__name__}")
    wrapper.__cause__ = detached(error)
    return wrapper


def copy_error(error: BaseException) -> BaseException:
    """A copy that gains no traceback when the error is raised; or itself, failing that."""
    try:
        clone = copy.copy(error)
        _assign(clone, "args", error.args)
        _assign(clone, "__cause__", error.__cause__)
    except Exception:  # its constructor does not take its args
        return error
    return clone
