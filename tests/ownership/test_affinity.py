"""Who may call a thread-bound object."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys

import pytest

from pyllama import BusyError, ClosedError, Mutex, ThreadBound, WrongThreadError
from pyllama.ownership import borrow_all, borrows, reads
from pyllama.testing import Actor, assert_thread_bound
from tests.ownership.toys import Memory, Pair, Tally, Weights


def test_the_error_names_the_object_both_threads_and_the_ways_out(other_thread):
    with Actor("maker") as maker, pytest.raises(WrongThreadError) as raised:
        other_thread.do(maker.do(Tally).add)
    for words in ("Tally", "'maker'", "'other'", "send()", "Mutex"):
        assert words in str(raised.value)


def test_a_refused_call_changes_nothing(other_thread):
    tally = Tally()
    for call in (tally.add, tally.close, tally.send, tally.__enter__, lambda: tally.view.value):
        with pytest.raises(WrongThreadError):
            other_thread.do(call)
    assert tally.add() == 1


def test_a_new_thread_is_not_the_owner_whose_id_it_reuses():
    with Actor() as first:
        tally = first.do(Tally)
    for _ in range(5):
        with Actor() as later, pytest.raises(WrongThreadError, match="reclaim"):
            later.do(tally.add)


def test_every_kind_of_member_is_checked_without_asking(other_thread):
    class Mixin:
        def mixed_in(self):
            return "mixed in"

    class Special(property):
        pass

    class Wrapper(Mixin, ThreadBound):
        def __init__(self):  # with no call of the base's
            self._value = 1

        @Special
        def value(self):
            """The value."""
            return self._value

        @value.setter
        def value(self, value):
            self._value = value

        def __len__(self):
            return 3

        def __enter__(self):
            return self

        def stream(self):
            yield 1

        async def later(self):
            return 1

    wrapper = Wrapper()
    assert_thread_bound(wrapper)
    with pytest.raises(WrongThreadError):
        other_thread.do(setattr, wrapper, "value", 2)
    assert (wrapper.value, wrapper.mixed_in(), len(wrapper)) == (1, "mixed in", 3)
    assert (type(Wrapper.value), Wrapper.value.__doc__) == (Special, "The value.")


def test_a_decorator_outside_borrows_does_not_run_before_the_check(other_thread):
    def remembered(method):
        cached = functools.cache(method)
        return functools.wraps(method)(lambda self: cached(self))

    class Cached(Tally):
        @remembered
        @borrows
        def name(self, memory):
            return memory.name

    cached = Cached()
    assert cached.name() == "tally"
    with pytest.raises(WrongThreadError):
        other_thread.do(cached.name)


def test_checking_leaves_the_method_resolution_order_alone():
    class Base(ThreadBound):
        name = property(lambda self: "base")

    class Left(Base):
        pass

    class Right(Base):
        name = property(lambda self: "right")

    class Both(Left, Right):
        pass

    assert Both().name == "right"


def _generator(self, pointer):
    yield pointer


async def _coroutine(self, pointer):
    return pointer


async def _async_generator(self, pointer):
    yield pointer


@pytest.mark.parametrize("decorator", [borrows, reads])
@pytest.mark.parametrize("method", [_generator, _coroutine, _async_generator])
def test_a_method_that_would_keep_the_pointer_past_its_call_is_refused(decorator, method):
    with pytest.raises(TypeError, match=f"{method.__name__} would go on"):
        decorator(method)


def test_the_pointer_is_neither_an_attribute_nor_a_parameter():
    assert not any(isinstance(value, Memory) for value in vars(Tally()).values())
    assert list(inspect.signature(Tally().add).parameters) == ["amount", "meanwhile"]


@pytest.mark.parametrize("meddle", [Tally.add, Tally.close, Tally.send, Mutex, Pair().adopt])
def test_reentry_from_a_callback_is_busy(meddle):
    tally = Tally()
    with pytest.raises(BusyError, match="middle of a call"):
        tally.add(meanwhile=lambda: meddle(tally))
    assert tally.add() == 1


def test_a_holder_cannot_move_or_close_while_its_part_is_in_a_call():
    pair = Pair()
    for meddle in (pair.send, pair.close):
        with pytest.raises(BusyError):
            pair.left.add(meanwhile=meddle)
    assert pair.add() == 2


def test_a_borrow_allows_calls_but_not_closing_or_moving():
    tally = Tally()
    with tally.pointer() as memory:
        with tally.view.pointer() as same:
            assert same is memory
        assert tally.add() == memory.value == 1
        for call in (tally.close, tally.send):
            with pytest.raises(BusyError, match="borrowed"):
                call()
    tally.close()
    with pytest.raises(ClosedError):
        tally.pointer()


def test_a_borrow_is_checked_where_it_is_entered(other_thread):
    tally = Tally()
    with pytest.raises(WrongThreadError):
        other_thread.do(tally.pointer().__enter__)
    tally.close()


def test_borrow_all_gives_all_or_none(other_thread):
    first, second, foreign = Tally(name="first"), Tally(name="second"), other_thread.do(Tally)
    assert borrow_all([first, second], lambda all: [m.name for m in all]) == ["first", "second"]
    with pytest.raises(WrongThreadError):
        borrow_all([first, foreign], pytest.fail)
    with pytest.raises(BusyError):
        borrow_all([first, second, first], pytest.fail)
    with pytest.raises(BusyError):
        borrow_all([first, second], lambda _: second.add())
    assert first.add() == second.add() == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_nothing_that_stands_for_a_pointer_is_copied(duplicate):
    for each in (Tally(), Tally().view, Pair(), Weights(), Mutex(Tally()), Tally().send()):
        with pytest.raises(TypeError, match=f"{type(each).__name__} cannot be copied"):
            duplicate(each)


def test_the_layer_and_the_harness_need_neither_llama_cpp_nor_pytest():
    script = """
import sys
sys.modules.update(pytest=None, _pyllama_native=None, cffi=None)
from pyllama.testing import assert_sendable
from tests.ownership.toys import Pair
assert_sendable(Pair())
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}{script}"], check=True)
