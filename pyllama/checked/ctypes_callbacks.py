"""Makes a ctypes callback keep its exceptions for the caller. callbacks.py has the round trip."""

import ast
import ctypes
import gc
import sys
import threading
from typing import Any

from pyllama.checked.callbacks import defer
from pyllama.checked.ctypes_objects import POINTERS


def python_function(objects: Any) -> Any:
    """The Python function behind a function pointer with these `_objects`, unless it is guarded."""
    thunk = objects.get("0") if isinstance(objects, dict) else None
    if type(thunk).__name__ != "CThunkObject":
        return None
    parts = (each for each in gc.get_referents(thunk) if not isinstance(each, type | Guarded))
    return next(filter(callable, parts), None)


class Guarded:
    """Stands in for a callback's function."""

    def __init__(self, function: Any, result_type: Any, on_error: str | None) -> None:
        self._function, self._maker = function, threading.get_ident()
        is_pointer = result_type is None or issubclass(result_type, POINTERS)
        self._convert = None if is_pointer else result_type
        self._on_error = ast.literal_eval(on_error) if on_error else None if is_pointer else 0
        # ctypes takes None for false. Where the rules say what an error gives, false does harm.
        self._needs_result = bool(on_error) or not (is_pointer or result_type is ctypes.c_bool)
        if not isinstance(sys.unraisablehook, _Hook):
            sys.unraisablehook = _Hook(sys.unraisablehook)

    def __call__(self, *args: Any) -> Any:
        try:
            if (result := self._function(*args)) is None and self._needs_result:
                raise TypeError(f"the callback {self._function!r} returned None; C needs a result")
            return self._convert(result).value if self._convert else result
        except BaseException as error:
            if not defer(error, sys._getframe().f_back, self._maker):
                raise
            return self._on_error


class _Hook:
    """Catches a Ctrl-C that came while C was running, and passes all else on to the older hook.

    Python raises that as it enters the next function, which is `Guarded.__call__`, and so before
    its `try`. ctypes would then print the exception and drop it.
    """

    def __init__(self, older: Any) -> None:
        self._older = older

    def __call__(self, unraisable: Any) -> None:
        traceback, caller = unraisable.exc_traceback, sys._getframe().f_back
        is_ours = traceback and traceback.tb_frame.f_code is Guarded.__call__.__code__
        if not (is_ours and defer(unraisable.exc_value, caller, threading.get_ident())):
            self._older(unraisable)
