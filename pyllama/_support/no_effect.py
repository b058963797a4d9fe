"""Warnings for the program that calls pyllama, such as for an argument that changes nothing."""

import functools
import inspect
import warnings
from typing import Any

# A warning points past the frames of these packages. `dataclasses.replace(sampling, ...)` stands
# between the program and `Sampling`, which warns.
_SKIPPED_PACKAGES = ("pyllama", "dataclasses")
_LONGEST_MESSAGE = 2000
_MOST_REMEMBERED = 256


def warn_no_effect(argument: str, reason: str) -> None:
    warn(f"{argument:.1000} has no effect {reason}")


def warn(message: str) -> None:
    """Give a `UserWarning` at the line of the program that called pyllama.

    `warnings.warn` remembers every different message for ever, in order to show each only once.
    Our messages may quote a request, so the clients of a server could fill its memory that way.
    We therefore give `warnings` a registry of our own, and keep only the recent registries.
    """
    frame = inspect.currentframe()
    assert frame
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _SKIPPED_PACKAGES:
        frame = frame.f_back
    message, file, line = message[:_LONGEST_MESSAGE], frame.f_code.co_filename, frame.f_lineno
    module = frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(message, UserWarning, file, line, module, _registry(message, file, line))


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _registry(message: str, file: str, line: int) -> dict[Any, Any]:
    """The dict in which `warnings` notes that it has shown this warning at this line."""
    return {}
