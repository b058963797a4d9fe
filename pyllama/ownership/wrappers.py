"""What the three checks (the owner check, `@borrows` and `@reads`) do to their wrapper function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

_RESUMABLE = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction


def check_wrapper(method: Callable[..., Any], wrapper: Wrapper, *, hide_pointer: bool) -> Wrapper:
    """Give `wrapper` the name and signature of `method`, mark it as a check, and return it.

    With `hide_pointer` the signature leaves out the parameter after `self`, since the wrapper
    supplies the pointer and its caller does not.
    """
    functools.update_wrapper(wrapper, method)
    vars(wrapper)["_check_wrapper"] = wrapper
    if hide_pointer:
        if any(resumes(inspect.unwrap(method)) for resumes in _RESUMABLE):
            raise TypeError(
                f"{method.__qualname__} would go on after its call, when the pointer may be freed; "
                "have the generator or coroutine call a plain method for each step"
            )
        signature = inspect.signature(method)
        this, _pointer, *rest = signature.parameters.values()
        vars(wrapper)["__signature__"] = signature.replace(parameters=[this, *rest])
    return wrapper


def is_check_wrapper(method: object) -> bool:
    # `functools.wraps` copies the mark to any decorator that is put around the wrapper. That
    # decorator's code would run before the check, so it needs a check of its own. The mark is
    # therefore the wrapper itself, and a copy of it does not count.
    return getattr(method, "_check_wrapper", None) is method
