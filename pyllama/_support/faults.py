"""Telling a fault that lasts from the failure of one request.

After an error on a GPU, Metal and CUDA fail every later decode. The error alone does not show
that, and neither does a count of failures, since one client can send any number of bad requests.
So after a failure the model is given a trivial input that no client has chosen. If that fails
too, the fault lasts.
"""

from collections.abc import Callable

from pyllama._support.failures import detached
from pyllama.errors import AbortedError, ContextFullError

# There are two, because damaged weights can spoil one token and leave the others sound.
TRIAL_TEXTS = ("a", "1")


def lasting_fault(compute: Callable[[str], object]) -> BaseException | None:
    """The error with which `compute` fails on every trial text, or None if the model works."""
    fault = None
    for text in TRIAL_TEXTS:
        try:
            compute(text)
        except (AbortedError, ContextFullError):  # these say nothing against the model
            return None
        except Exception as error:
            fault = detached(error)
        else:
            return None
    return fault
