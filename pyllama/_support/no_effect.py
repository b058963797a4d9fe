"""Warnings for the program that calls pyllama, such as for an argument that changes nothing."""

import functools
import inspect
import warnings
from typing import Any

_BETWEEN = ("pyllama", "dataclasses")  # the second has replace()
_LONGEST_MESSAGE = 2000
_MOST_REMEMBERED = 256


def warn_no_effect(argument: str, reason: str) -> None:
    warn(f"{argument:.1000} has no effect {reason}")


def warn(message: str) -> None:
    """Warn at the line that called pyllama, however deep inside it this is.

    `warnings.warn` would keep every different message for ever, to show it only once. Ours may
    quote a request, so the clients of a server could fill its memory that way.
    """
    frame = inspect.currentframe()
    assert frame
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame = frame.f_back
    message, file, line = message[:_LONGEST_MESSAGE], frame.f_code.co_filename, frame.f_lineno
    module = frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(message, UserWarning, file, line, module, _registry(message, file, line))


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _registry(message: str, file: str, line: int) -> dict[Any, Any]:
    """Where `warnings` notes that it has shown this warning. Only the recent ones keep theirs."""
    return {}
