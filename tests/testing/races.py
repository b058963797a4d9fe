"""Races in users' kind of code. Each function gives `explore`'s arguments, mended or not."""

import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from types import SimpleNamespace

MODULE_LOCK = threading.Lock()


def guard(mended):
    return Lock() if mended else contextlib.nullcontext()


def lost_update(mended):
    def add(it):
        with MODULE_LOCK if mended else contextlib.nullcontext():
            it.count += 1

    return lambda: SimpleNamespace(count=0), [add, add], lambda it: it.count == 2


def lazy_initialisation(mended):
    def use(it):
        if it.model is None:
            with it.lock:
                if it.model is None:
                    it.model = object()
        it.used.append(it.model)

    def setup():
        return SimpleNamespace(model=None, used=[], lock=guard(mended))

    return setup, [use, use, use], lambda it: len(set(it.used)) == 1


def published_too_early(mended):
    def load(it):
        table = {}
        if not mended:
            it.table = table
        table["key"] = 1
        it.table = table

    def read(it):
        assert it.table is None or it.table["key"]

    return lambda: SimpleNamespace(table=None), [load, read], None


def evicted_between_check_and_use(mended):
    def get(cache):
        return cache.get("key") if mended else "key" in cache and cache["key"]

    return lambda: {"key": 1}, [get, lambda cache: cache.clear()], None


def changed_while_iterated(mended):
    def total(sizes):
        return sum(size for size in (list(sizes.values()) if mended else sizes.values()))

    return lambda: {"a": 1, "b": 2}, [total, lambda sizes: sizes.update(c=3)], None


def lock_order(mended):
    def forward(locks):
        with locks[0], locks[1]:
            pass

    def backward(locks):
        with locks[1], locks[0]:
            pass

    return lambda: [Lock(), threading.RLock()], [forward, forward if mended else backward], None


def lost_wakeup(mended):
    def wait(it):
        if not it.ready:
            with it.changed:
                if not (mended and it.ready):
                    it.changed.wait()

    def signal(it):
        with it.changed:
            it.ready = True
            it.changed.notify()

    return lambda: SimpleNamespace(ready=False, changed=threading.Condition()), [wait, signal], None


def queue_emptied_by_another(mended):
    def take(jobs):
        if not jobs.empty():
            with contextlib.suppress(queue.Empty):
                jobs.get(timeout=60 if mended else None)

    def setup():
        (jobs := queue.Queue()).put(1)
        return jobs

    return setup, [take, take], None


def sleep_in_place_of_a_wait(mended):
    def write(it):
        it.value = 1
        time.sleep(5)
        it.value = 2
        it.done.set()

    def read(it):
        it.done.wait() if mended else time.sleep(10)
        assert it.value == 2

    return lambda: SimpleNamespace(value=0, done=threading.Event()), [write, read], None


def race_inside_a_pool(mended):
    def count(it):
        def add():
            with it.lock:
                it.count += 1

        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(add), pool.submit(add)]:
                future.result()

    return lambda: SimpleNamespace(count=0, lock=guard(mended)), [count], lambda it: it.count == 2


def seen_between_two_writes(mended):
    """It takes two preemptions."""

    def write(it):
        with it.lock:
            it.value = 1
            it.value = 0

    def read(it):
        with it.lock:
            first = it.value
            assert (first, it.value) != (1, 0)

    return lambda: SimpleNamespace(value=0, lock=guard(mended)), [write, read], None


USERS = [
    lost_update,
    lazy_initialisation,
    published_too_early,
    evicted_between_check_and_use,
    changed_while_iterated,
    lock_order,
    lost_wakeup,
    queue_emptied_by_another,
    sleep_in_place_of_a_wait,
    race_inside_a_pool,
    seen_between_two_writes,
]
