"""Waiting for what happens in another process, where no event can be shared."""

import time


def eventually(probe, patience=60):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + patience
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
