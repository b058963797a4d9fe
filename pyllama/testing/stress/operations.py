"""How a workload marks its operations, and how the child process finds the workload's class."""

import importlib
import inspect
import os
import random
import runpy
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

Method = TypeVar("Method", bound=Callable[[Any, random.Random], object])


@overload
def operation(method: Method, /) -> Method: ...
@overload
def operation(*, weight: float) -> Callable[[Method], Method]: ...
def operation(method: Any = None, /, *, weight: float = 1) -> Any:
    """Mark a method for `stress` to call, in proportion to `weight`, with a `random.Random`."""
    if method is not None and not callable(method):
        raise TypeError(f"give the weight by name: @operation(weight={method!r})")
    if not 0 < weight < float("inf"):
        raise ValueError(f"weight must be a number above 0, not {weight!r}")

    def mark(method: Method) -> Method:
        vars(method)["__stress_weight__"] = weight
        return method

    return mark if method is None else mark(method)


def operation_weights(workload: type) -> dict[str, float]:
    marked = inspect.getmembers(workload, lambda member: hasattr(member, "__stress_weight__"))
    return {name: method.__stress_weight__ for name, method in marked}


def is_async(workload: type) -> bool:
    """Whether an operation or `finish` is an `async def`, with or without decorators."""

    def async_def(method: object) -> bool:
        return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)

    names = [*operation_weights(workload), *["finish"] * hasattr(workload, "finish")]
    return any(async_def(inspect.unwrap(getattr(workload, name), stop=async_def)) for name in names)


def workload_location(workload: type) -> list[str]:
    """The module, file and name of the class, from which `load_workload` gets it in the child."""
    if not isinstance(workload, type) or not operation_weights(workload):
        raise TypeError(f"the workload must be a class with @operation methods, not {workload!r}")
    file = getattr(sys.modules.get(workload.__module__), "__file__", None)
    if "<locals>" in workload.__qualname__ or not file or not os.path.isfile(file):
        raise ValueError(
            f"the child process could not import {workload.__qualname__}; "
            "define it at the top level of a file"
        )
    return [workload.__module__, os.path.abspath(file), workload.__qualname__]


def load_workload(module: str, file: str, name: str) -> Any:
    namespace = None
    if module != "__main__":
        try:
            namespace = vars(importlib.import_module(module))
        except ModuleNotFoundError as error:  # pytest can import a file that is on no path
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    outermost, *inner = name.split(".")
    found = (namespace or runpy.run_path(file, run_name="__stress__"))[outermost]
    for part in inner:
        found = getattr(found, part)
    return found
