"""The warning for an argument that is accepted, and changes nothing."""

import inspect
import warnings

_BETWEEN = ("pyllama", "dataclasses")  # the second has replace()


def warn_no_effect(argument: str, reason: str) -> None:
    """Warn at the line that called pyllama, however deep inside it this is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{argument} has no effect {reason}", UserWarning, stacklevel=level)
