"""A warning may quote a client's request, so what is kept of warnings must be bounded."""

import gc
import sys
import warnings

from pyllama._support.no_effect import warn_no_effect


def test_ever_new_warnings_are_not_all_kept():
    def warn_of(keys):
        for key in keys:
            warn_no_effect(f"the key {key}", "here")
        gc.collect()
        return sys.getallocatedblocks()

    with warnings.catch_warnings():
        warnings.simplefilter("default")
        warnings.showwarning = lambda *args: None
        before = warn_of(range(1000))
        assert warn_of(range(1000, 11_000)) - before < 1000


def test_a_warning_is_shown_once_at_the_callers_line_and_is_short():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            warn_no_effect("x" * 100_000, "here")
    [shown] = caught
    assert shown.filename == __file__
    assert len(str(shown.message)) < 2000 and str(shown.message).endswith("has no effect here")
