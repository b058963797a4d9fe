"""Giving a checking wrapper the name and signature of the method it wraps."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

_RESUMABLE = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction


def guarded_like(method: Callable[..., Any], wrapper: Wrapper, *, hide_pointer: bool) -> Wrapper:
    functools.update_wrapper(wrapper, method)
    vars(wrapper)["_guarded"] = wrapper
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


def is_guarded(method: object) -> bool:
    # By identity, as `functools.wraps` copies the mark to a decorator that runs before the check.
    return getattr(method, "_guarded", None) is method
