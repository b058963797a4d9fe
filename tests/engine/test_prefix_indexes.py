"""The tree in memory and the index in a store, against a search of all texts. There is no model.

A page's cells here spell the whole text up to its end, so a page of another text would show.
"""

import doctest
from random import Random

import pytest

from pyllama._support.prefix import common_prefix
from pyllama.core.context.pages import Page, Saved, Snapshot, with_stops
from pyllama.engine import stored
from pyllama.engine.parking import Parking
from pyllama.engine.stored import StoredPrefixes, Text, Wanted
from tests.engine.test_store import PlainStore, TouchedStore

SCOPE = b"scope"


def related_texts(random, count):
    texts = [[]]
    for _ in range(count):
        start = random.choice(texts)
        start = start[: random.choice([len(start), random.randint(0, len(start))])]
        texts.append(start + random.choices(range(3), k=random.choice([1, 3, 20, 90])))
        yield texts[-1]


def park(parking, text, pin=None):
    old = parking.contents(SCOPE, text)
    starts = range(old.length, len(text), 16)
    new = [Page(at, text[at : at + 16], memoryview(bytes(text[: at + 16]))) for at in starts]
    saved = Saved(len(text), (*old.pages, *new), (Snapshot(len(text), memoryview(bytes(text))),))
    parking.add(SCOPE, text, saved, pin)
    return saved


def assert_is_of(text, saved):
    covered = 0
    for page, stop in with_stops(saved.pages, saved.length):
        assert page.start == covered < stop <= page.stop
        assert page.cells[:stop] == bytes(text[:stop])
        covered = stop
    assert covered == saved.length
    assert all(each.data == bytes(text[: saved.length]) for each in saved.snapshots)


def longest(texts, text, needs_snapshots):
    shared = [(common_prefix(each, text), len(each)) for each in texts]
    return max((n for n, whole in shared if n == whole or not needs_snapshots), default=0)


def read(prefixes, text):
    return prefixes.read(Wanted(Text(SCOPE, text), Saved(), 0, 10**6, lambda: True))


def test_the_worked_example():
    assert doctest.testmod(stored) == (0, 1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("needs_snapshots", [False, True])
def test_the_tree_finds_the_longest_prefix_and_keeps_each_token_once(seed, needs_snapshots):
    parking, texts = Parking(10**9, needs_snapshots), []
    for text in related_texts(Random(seed), 80):
        found = parking.find(SCOPE, text, len(text))
        assert found.length == longest(texts, text, needs_snapshots)
        assert_is_of(text, found)
        assert not parking.find(b"another", text, len(text))
        park(parking, text)
        texts.append(text)
    prefixes = {tuple(each[:n]) for each in texts for n in range(1, len(each) + 1)}
    assert sum(len(page.tokens) for page in parking._children.values()) == len(prefixes)


@pytest.mark.parametrize("seed", range(5))
def test_a_full_tree_keeps_what_is_pinned_and_nothing_out_of_reach(seed):
    parking, random = Parking(30_000, needs_snapshots=True), Random(seed)
    park(parking, pinned := [1] * 100, pin="a job")
    for text in related_texts(random, 200):
        assert_is_of(text, parking.find(SCOPE, text, len(text)))
        saved = park(parking, text)
        if random.random() < 0.1 and text[0] != 1:
            parking.discard(Saved(pages=saved.pages[:1]))
            assert not parking.contents(SCOPE, text)
        assert parking.bytes == sum(part.size for part in parking._parts) <= 30_000
        parents = [at[0] if isinstance(at, tuple) else at for at in parking._parts.values()]
        assert all(each == SCOPE or each in parking._parts for each in parents)
    assert parking.find(SCOPE, pinned, 100).length == 100
    parking.unpin("a job")
    parking.make_room(30_000)
    assert (parking.bytes, parking._children, parking._snapshots) == (0, {}, {})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("needs_snapshots", [False, True])
def test_the_index_finds_the_longest_prefix_in_few_trips(seed, needs_snapshots):
    store, texts, random = PlainStore(), [], Random(seed)
    prefixes = StoredPrefixes(store, needs_snapshots, pytest.fail)
    replicas = [Parking(10**9, needs_snapshots) for _ in range(3)]  # each cuts its own pages
    for text in related_texts(random, 120):
        store.gets.clear()
        found = read(prefixes, text)
        assert found.matched == longest(texts, text, False)
        # A snapshot that was added to a text afterwards may be listed off the search's way.
        assert found.length == found.matched or needs_snapshots
        assert found.length == len(text) or text not in texts
        assert sum("-index" in key for key in store.gets) <= len(text).bit_length()
        assert_is_of(text, found)
        prefixes.write(Text(SCOPE, text), park(random.choice(replicas), text))
        texts.append(text)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("needs_snapshots", [False, True])
def test_a_store_that_forgets_gives_no_wrong_page_and_has_what_was_just_written(
    seed, needs_snapshots
):
    store, random, parking = TouchedStore(), Random(seed), Parking(8000, needs_snapshots)
    for text in related_texts(random, 120):
        prefixes = StoredPrefixes(store, needs_snapshots, pytest.fail)
        assert_is_of(text, read(prefixes, text))
        prefixes.write(Text(SCOPE, text), park(parking, text))
        assert read(prefixes, text).length == len(text)
        for key in random.sample(sorted(store.entries), 2):
            store.delete(key)
