"""Which texts are in the next batch. It has no threads and no clock.

A job is one call's texts, cut into parts that each fit in a batch. The job with the fewest tokens
left goes next, so a small one never waits for a large one. That alone could starve a large job, so
the oldest gets turns as well. Say that A and B are large, A came first, B is the smaller, and the
small jobs x and y arrive during the third batch:

    B  A  B  xy  A  B  A  B ...

A batch's spare room goes to jobs that it can finish, as y here. It is not filled up with the texts
of a large job, because x and y would then have to wait for those.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyllama.core.context.embeddings import Tokenized
from pyllama.generation.stream import Waiter

Rows: TypeAlias = NDArray[np.float32]

# How many turns in a row the oldest job gives up to jobs that those turns finish.
_MOST_SKIPS = 8
# How many jobs are offered a batch's spare room, so that a long queue does not slow each batch.
_MOST_CANDIDATES = 512


class BatchSize(NamedTuple):
    texts: int
    tokens: int


def count_tokens(texts: Tokenized) -> int:
    return sum(map(len, texts))


class Job:
    """The caller sets `cancelled`. All else is changed by the embedder's thread alone."""

    def __init__(self, texts: Tokenized, normalize: bool, size: BatchSize, waiter: Waiter) -> None:
        self.parts = deque(_cut(texts, size))
        """The texts that have yet to be computed."""
        self.tokens_left = count_tokens(texts)
        self.normalize = normalize
        self.waiters = deque([waiter])
        self.rows: list[Rows] = []
        self.outcome: Rows | BaseException | None = None
        self.cancelled = False
        self.started = 0.0
        """When its first batch began, by `time.monotonic()`."""


def _cut(texts: Tokenized, size: BatchSize) -> Iterator[Tokenized]:
    """A text is never split, so one that is longer than a batch makes a part by itself."""
    part, tokens = Tokenized(), 0
    for text in texts:
        if part and (len(part) == size.texts or tokens + len(text) > size.tokens):
            yield part
            part, tokens = Tokenized(), 0
        part.append(text)
        tokens += len(text)
    yield part


class Schedule:
    def __init__(self, size: BatchSize) -> None:
        self.jobs: dict[Job, None] = {}
        """The jobs that have parts left, in the order in which they came."""
        self._size, self._skips = size, 0

    def next_batch(self) -> list[Job]:
        """The jobs whose first parts are to be computed together."""
        oldest, smallest = next(iter(self.jobs)), min(self.jobs, key=attrgetter("tokens_left"))
        allowed = _MOST_SKIPS if len(smallest.parts) == 1 else 1
        batch = self._filled(smallest if self._skips < allowed else oldest)
        self._skips = 0 if oldest in batch else self._skips + 1
        return batch

    def _filled(self, first: Job) -> list[Job]:
        batch = [first]
        texts = self._size.texts - len(first.parts[0])
        tokens = self._size.tokens - count_tokens(first.parts[0])
        for job in itertools.islice(self.jobs, _MOST_CANDIDATES):
            is_last_part = len(job.parts) == 1 and job is not first
            if is_last_part and len(job.parts[0]) <= texts and job.tokens_left <= tokens:
                batch.append(job)
                texts -= len(job.parts[0])
                tokens -= job.tokens_left
        return batch
