"""`explore_interrupts` finds what a Ctrl-C leaves behind."""

import io
import logging
import threading

import pytest

from pyllama.testing import Actor, explore_interrupts


def test_a_lock_that_an_interrupt_leaves_held_is_found():
    def use(lock):
        lock.acquire()
        lock.release()

    with pytest.raises(AssertionError, match=r"(?s)left held.*lock.acquire\(\)"):
        explore_interrupts(threading.Lock, use, patience=0.05)


def test_loggings_own_lock_is_spared():
    def log(handler):
        handler.handle(logging.makeLogRecord({}))

    with Actor(timeout=5) as other:
        handler = logging.StreamHandler(io.StringIO())
        assert explore_interrupts(lambda: handler, log, lambda it: other.do(log, it)) > 0


def test_an_update_that_an_interrupt_tears_is_found():
    def torn(pair):
        for item in 1, 2:
            pair.append(item)

    def is_whole(pair):
        return len(pair) != 1

    with pytest.raises(AssertionError, match="returned False"):
        explore_interrupts(list, torn, is_whole)
    assert explore_interrupts(list, lambda pair: pair.extend([1, 2]), is_whole) > 0
