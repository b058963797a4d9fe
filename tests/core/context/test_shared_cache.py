"""The context's count of cells, against how many more llama.cpp really takes."""

from random import Random

import pytest

from pyllama import ContextFullError
from pyllama.core.context.shared_cache import SharedCache
from tests.core.support import context, feed, noise


@pytest.mark.parametrize("seed", range(8))
def test_the_cells_that_are_said_to_be_free_are_exactly_those_that_are(plain, seed):
    random, ctx = Random(seed), context(plain, 512, 5)
    cache = SharedCache(ctx)
    for _ in range(30):
        seq, other = random.choices(range(4), k=2)
        match random.randrange(3):
            case 0:
                feed(ctx, noise(random.randint(1, 15)), seq=seq)
            case 1:
                cache.copy(other, seq, random.randint(0, cache.length(other)))
            case 2:
                cache.remove(seq, random.randint(0, cache.length(seq)))
    feed(ctx, noise(512 - cache.cells(range(4))), seq=4)
    with pytest.raises(ContextFullError):
        feed(ctx, [1], seq=0)


def test_prefixes_and_the_cells_that_a_prefix_adds(plain):
    ctx = context(plain, 256, 3)
    cache = SharedCache(ctx)
    feed(ctx, [1, 2, 3, 4])
    cache.copy(0, 1, 2)
    feed(ctx, [9, 9, 9], seq=1)
    assert cache.prefixes([1, 2, 3, 9]) == [3, 2, 0]
    assert [cache.cells([1], (0, length)) for length in range(5)] == [5, 5, 5, 6, 7]
