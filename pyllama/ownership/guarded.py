"""Dressing a checking wrapper up as the method it wraps."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def guarded_like(method: Callable[..., Any], wrapper: Wrapper, *, hide_pointer: bool) -> Wrapper:
    functools.update_wrapper(wrapper, method)
    vars(wrapper)["_guarded"] = True
    if hide_pointer:
        signature = inspect.signature(method)
        this, _pointer, *rest = signature.parameters.values()
        vars(wrapper)["__signature__"] = signature.replace(parameters=[this, *rest])
    return wrapper


def is_guarded(method: object) -> bool:
    return hasattr(method, "_guarded")
