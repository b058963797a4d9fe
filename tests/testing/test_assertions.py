"""Each assertion passes what keeps the rule, and names what breaks it."""

import asyncio
import contextlib
import functools
import re
import sqlite3
import subprocess
import threading
from pathlib import Path

import pytest

from pyllama import BusyError, Context, Mutex, ThreadBound
from pyllama.testing import assert_sendable, assert_shareable, assert_thread_bound
from tests.components import missing
from tests.llama_cpp.test_peer import PEER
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


class Wrapper:
    def size(self):
        return 1

    def complete(self, prompt):
        return prompt

    def look_up(self, *keys):
        return keys[0]

    def reset(self):
        raise SystemExit


class BoundWrapper(Wrapper, ThreadBound):
    pass


@pytest.mark.parametrize(
    ("check", "kind"), [(assert_shareable, Wrapper), (assert_sendable, BoundWrapper)]
)
def test_a_method_that_was_not_checked_fails_until_calls_or_ignore_names_it(check, kind):
    with pytest.raises(AssertionError, match=r"cannot tell.*`calls`.*`ignore`") as raised:
        check(kind())
    assert str(raised.value).splitlines()[1:] == [
        "  complete needs arguments",
        "  look_up raises IndexError('tuple index out of range') on the calling thread",
        "  reset might end, change or block the object",
    ]
    calls = {"complete": lambda wrapper: wrapper.complete("Hello")}
    with pytest.raises(AssertionError, match="look_up raises"):
        check(kind(), calls)
    with pytest.warns(UserWarning, match=r":\n  reset might end, change or block the object$"):
        check(kind(), calls, ignore=["look_up"])
    check(kind(), calls, ignore=["look_up", "reset"])


def test_what_has_nothing_to_call_is_not_shown_to_be_shareable():
    with pytest.raises(AssertionError, match="No method was called"):
        assert_shareable(object())
    with pytest.raises(AssertionError, match="close might end"):
        assert_shareable(Plain(), ignore=["write"])


def test_pyllamas_own_methods_need_no_calls_and_are_returned(tiny_model):
    unchecked = assert_shareable(tiny_model, {"tokenize": lambda model: model.tokenize("Hello")})
    assert unchecked["detokenize"] == "needs arguments" and "close" in unchecked
    assert not {"tokenize", "n_vocab"} & set(unchecked)

    class Overriding(Mutex):
        def run(self, function):
            pass

    with pytest.raises(AssertionError, match=r":\n  run needs arguments$"):
        assert_shareable(Overriding(Tally()))


@pytest.mark.peer
def test_llama_cpp_pythons_llama_does_not_pass_as_shareable(f16_path):
    if not PEER.exists():
        missing("llama-cpp-python is not in .cache/peer; run `make test-peer`")
    script = (
        "import sys; from llama_cpp import Llama; from pyllama.testing import assert_shareable\n"
        "assert_shareable(Llama(sys.argv[1], n_ctx=64, n_threads=1, verbose=False))"
    )
    command = [PEER, "-c", script, f16_path]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 1 and "cannot tell whether this Llama is shareable" in ran.stderr
    for name in ("__call__", "create_completion", "eval", "generate", "tokenize"):
        assert f"  {name} needs arguments" in ran.stderr
    assert "  reset might" in ran.stderr


def only_at_home():
    if threading.current_thread() is not threading.main_thread():
        raise ValueError("the body ran")


class Deferring:
    async def coroutine(self):
        only_at_home()

    def returns_coroutine(self):
        return self.coroutine()

    async def awaits_to_a_coroutine(self):
        return self.coroutine()

    async def generator(self):
        yield only_at_home()

    @contextlib.asynccontextmanager
    async def block(self):
        yield only_at_home()

    async def leaves_a_task(self):
        await asyncio.wait([asyncio.create_task(self.coroutine())])

    def __await__(self):
        return self.coroutine().__await__()

    def awaitable(self):
        return self


class BoundDeferring(Deferring, ThreadBound):
    pass


@pytest.mark.parametrize(
    ("check", "kind"), [(assert_shareable, Deferring), (assert_sendable, BoundDeferring)]
)
def test_whatever_a_call_puts_off_is_run(check, kind):
    with pytest.raises(AssertionError) as raised:
        check(kind())
    named = re.findall(r"(\w+) raised ValueError", str(raised.value))
    assert set(named) == {name for name in vars(Deferring) if not name.startswith("_")}


def test_a_coroutine_that_cannot_be_run_is_no_pass():
    class Later:
        async def ask(self):
            pass

    with pytest.raises(AssertionError, match=r"ask: coroutine .* was never awaited"):
        assert_shareable(Later(), {"ask": lambda later: [later.ask()]})

    async def inside_a_loop():
        assert_shareable(Later())

    with pytest.raises(AssertionError, match=r"ask raises.*no event loop is running"):
        asyncio.run(inside_a_loop())


def test_a_coroutine_that_hangs_or_is_cancelled_is_named(monkeypatch):
    class Stuck:
        async def hang(self):
            await asyncio.Event().wait()

        async def quit(self):
            raise asyncio.CancelledError

    monkeypatch.setattr("pyllama.testing.members.PATIENCE", 0.05)
    with pytest.raises(AssertionError, match=r"hang raised.*Event\(\).*\n  quit raised Cancelled"):
        assert_shareable(Stuck(), {"hang": Stuck.hang, "quit": Stuck.quit})


def test_an_asyncio_lock_does_not_make_an_object_shareable_between_threads():
    class Locked:
        lock = asyncio.Lock()

        async def ask(self):
            async with self.lock:
                await asyncio.sleep(0.002)

    with pytest.raises(AssertionError, match=r"ask raised .*different event loop"):
        assert_shareable(Locked())


def test_another_librarys_error_can_be_expected():
    options = {"error": sqlite3.ProgrammingError, "ignore": ["interrupt", "__enter__"]}
    bound, free = (sqlite3.connect(":memory:", check_same_thread=flag) for flag in (True, False))
    with contextlib.closing(bound), contextlib.closing(free):
        with pytest.raises(AssertionError, match=r"backup raised TypeError.*ignore") as raised:
            assert_thread_bound(bound, **options)
        options["ignore"] += re.findall(r"(\w+) raised TypeError", str(raised.value))
        assert_thread_bound(bound, **options)
        with pytest.raises(AssertionError, match="commit ran on another thread"):
            assert_thread_bound(free, **options)


def test_a_class_method_is_named_and_not_called():
    class Pool:
        @classmethod
        def default(cls):
            raise SystemExit

        def size(self):
            return 0

    with pytest.warns(UserWarning, match="default is a static or class method"):
        assert list(assert_shareable(Pool())) == ["default"]
