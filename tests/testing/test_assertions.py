"""Each assertion passes what keeps the rule, and names what breaks it."""

import contextlib
import functools
import sqlite3
import threading

import pytest

from pyllama import BusyError, Context, Mutex, ThreadBound
from pyllama.testing import assert_sendable, assert_shareable, assert_thread_bound
from tests.ownership.toys import Pair, Tally, Weights


class Plain:
    def __init__(self):
        self.words, self.open = [], True

    def write(self, word):
        self.words.append(word)

    def close(self):
        self.open = False


class Forwarder:
    """Bound only because its part is."""

    def __init__(self):
        self._tallies = {"main": [Tally()]}

    def add(self, text):
        return self._tallies["main"][0].add(len(text))


class Database(ThreadBound):
    """sqlite3 ties a connection to its thread, and send() cannot move that."""

    def __init__(self):
        self._connection = sqlite3.connect(":memory:")

    def version(self):
        return self.query("pragma user_version")

    def query(self, sql):
        return self._connection.execute(sql).fetchall()

    def close(self):
        self._connection.close()
        super().close()


def test_what_keeps_the_rules_passes_and_is_left_usable_and_owned():
    pair, weights = Pair(), Weights()
    assert_thread_bound(pair)
    assert_thread_bound(pair.left.view)
    assert pair.add() == 2
    assert_sendable(pair)
    assert_thread_bound(pair)
    for shared in (weights, Mutex(Tally())):
        assert_shareable(shared)
        assert_sendable(shared)
    assert pair.add() > 2 and weights.read() == 0


def test_an_unprotected_object_is_not_thread_bound_and_is_not_closed():
    plain = Plain()
    with pytest.raises(AssertionError, match="Plain is not thread-bound:\n  write ran on another"):
        assert_thread_bound(plain)
    assert plain.open
    with pytest.raises(AssertionError, match="close ran"):
        assert_thread_bound(plain, ignore=["write"])


def test_one_unchecked_method_among_checked_ones_is_named_alone():
    class Leaky(Pair):
        @functools.cache  # noqa: B019
        def total(self):
            return 0

    with pytest.raises(AssertionError, match=r"bound:\n  total ran on another thread$"):
        assert_thread_bound(Leaky())
    assert_thread_bound(Leaky(), ignore=["total"])


def test_generators_and_coroutines_are_run_to_see_if_they_refuse():
    class Lazy:
        tally = Tally()

        def stream(self):
            yield self.tally.add()

        async def later(self):
            return self.tally.add()

    assert_thread_bound(Lazy())


def test_calls_give_the_arguments_that_none_cannot_stand_for():
    with pytest.raises(AssertionError, match=r"add raised TypeError.*name it in calls"):
        assert_thread_bound(Forwarder())
    assert_thread_bound(Forwarder(), {"add": lambda forwarder: forwarder.add("text")})


def test_with_nothing_to_try_or_a_closed_object_nothing_is_shown():
    with pytest.raises(AssertionError, match="no public method"):
        assert_thread_bound(object())
    with Tally() as closed:
        pass
    for check in (assert_thread_bound, assert_sendable):
        with pytest.raises(AssertionError, match="ClosedError"):
            check(closed)


@pytest.mark.parametrize("check", [assert_thread_bound, assert_sendable, assert_shareable])
def test_bad_arguments(check):
    with pytest.raises(ValueError, match="has no 'ad'"):
        check(Pair(), {"ad": Pair.add})
    with pytest.raises(TypeError, match="calls must be a dict"):
        check(Pair(), [Pair.add])
    with pytest.raises(TypeError, match="list of names"):
        check(Pair(), ignore="add")


def test_what_has_no_send_of_its_own_is_not_sendable():
    for unsendable in (Plain(), Tally().view):
        with pytest.raises(AssertionError, match="send is missing"):
            assert_sendable(unsendable)
    pair = Pair()
    with pytest.raises(AssertionError, match=r"send raised.*part of a Pair"):
        assert_sendable(pair.left)


def test_a_part_that_was_not_adopted_is_found():
    class Forgetful(ThreadBound):
        def __init__(self):
            self.inner = Forwarder()
            self.shared = Mutex(Tally())

        def add(self):
            return self.inner.add("a")

    forgetful = Forgetful()
    with pytest.raises(AssertionError) as raised:
        assert_sendable(forgetful)
    [_, behind, method] = str(raised.value).splitlines()
    assert "Forgetful.inner._tallies['main'][0] stayed behind" in behind
    assert "add raised WrongThreadError" in method
    assert forgetful.add() == 2


def test_an_affinity_that_is_not_ours_is_found():
    with Database() as database:
        with pytest.raises(AssertionError, match="version raised ProgrammingError"):
            assert_sendable(database)
        with pytest.raises(AssertionError, match="query raised ProgrammingError"):
            assert_sendable(database, {"query": lambda db: db.query("select 1")})
        assert database.version() == [(0,)]


def test_a_context_or_what_holds_one_is_not_shareable(tiny_model):
    with Context(tiny_model, n_ctx=256, n_threads=1) as ctx:
        with pytest.raises(AssertionError, match=r"Context is not shareable:\n.*decode"):
            assert_shareable(ctx)
        assert ctx.n_ctx == 256
    with pytest.raises(AssertionError, match=r"_tallies.* belongs to one thread"):
        assert_shareable(Forwarder())
    with pytest.raises(AssertionError, match="add raised WrongThreadError"):
        assert_shareable(Forwarder(), {"add": lambda forwarder: forwarder.add("text")})


@pytest.mark.parametrize("error", [RuntimeError, BusyError])
def test_calls_really_overlap_and_only_busy_is_a_fair_answer(error):
    class Narrow:
        inside, collided = threading.Lock(), threading.Event()

        def work(self):
            if not self.inside.acquire(blocking=False):
                self.collided.set()
                raise error("two at once")
            if threading.current_thread() is not threading.main_thread():
                self.collided.wait()
            self.inside.release()

    if error is BusyError:
        assert_shareable(Narrow())
    else:
        with pytest.raises(AssertionError, match="work raised RuntimeError"):
            assert_shareable(Narrow())
    assert Narrow.collided.is_set()


def test_a_call_that_fails_even_at_home_is_reported():
    with pytest.raises(AssertionError, match=r"read raised ZeroDivisionError.*calling thread"):
        assert_shareable(Weights(), {"read": lambda weights: 1 / weights.read()})


def test_an_assertion_that_checked_nothing_says_so():
    class Picky:
        def look_up(self, key):
            raise KeyError(key)

    with pytest.warns(UserWarning, match="Picky could be checked.*: look_up\\."):
        assert_shareable(Picky())


def test_another_librarys_error_can_be_expected():
    options = {"error": sqlite3.ProgrammingError, "ignore": ["interrupt", "__enter__"]}
    bound, free = (sqlite3.connect(":memory:", check_same_thread=flag) for flag in (True, False))
    with contextlib.closing(bound), contextlib.closing(free), pytest.warns(match="skipped: backup"):
        assert_thread_bound(bound, **options)
        with pytest.raises(AssertionError, match="commit ran on another thread"):
            assert_thread_bound(free, **options)
