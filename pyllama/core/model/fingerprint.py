"""The hashes by which a saved state knows the weights that it was computed with."""

import os
from bisect import bisect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, Self

import xxhash

# Each read releases the GIL, and getting it back from a busy thread takes 5 ms, so reads are large.
_READ_SIZE = 8 << 20

# The sampled hash of a file over 512 MiB covers its first 32 MiB, and 8,192 evenly spread blocks of
# 4 KiB. Stored states carry that hash, so these four numbers must never change.
_SAMPLED_ABOVE = 512 << 20
_HEAD = 32 << 20
_SAMPLES = 8192
_SAMPLE_SIZE = 4096


class Fingerprint(NamedTuple):
    whole: bytes
    """A hash of every byte. New states are saved under this hash."""
    sampled: bytes
    """The hash that earlier releases saved states under. Up to 512 MiB, it equals `whole`.

    For a larger file it covers the metadata, but only samples of the weights, so a fine-tune may
    have the same hash. A state with this hash has usable tokens, but its cache may be wrong.
    """

    @classmethod
    def of_files(cls, files: Sequence[tuple[int, int]], stopped: Callable[[], bool]) -> Self:
        """Hash the parts of a model, each given as `(descriptor, size)`, unless `stopped()`."""
        whole, sampled = xxhash.xxh3_128(), xxhash.xxh3_128()
        for descriptor, size in files:
            samples = _samples(size)
            for start in range(0, size, _READ_SIZE):
                if stopped():
                    raise InterruptedError("the files have been closed")
                block = memoryview(os.pread(descriptor, min(_READ_SIZE, size - start), start))
                whole.update(block)
                sampled.update(_within(block, start, samples) if samples else block)
            for each in (whole, sampled):
                each.update(size.to_bytes(8, "little"))
        return cls(whole.digest(), sampled.digest())

    def followed_by(self, whole: bytes, sampled: bytes) -> Self:
        """The fingerprint of these weights together with something that changes their results.

        That may be an adapter, a projector or overridden metadata. Each argument is hashed into
        the field of the same name.
        """
        digest = xxhash.xxh3_128_digest
        return type(self)(digest(self.whole + whole), digest(self.sampled + sampled))


def _samples(size: int) -> list[tuple[int, int]]:
    """The start and end of each sample, in order. A small file is hashed whole, and has none."""
    if size <= _SAMPLED_ABOVE:
        return []
    span = size - _HEAD - _SAMPLE_SIZE
    starts = [_HEAD + span * index // _SAMPLES for index in range(1, _SAMPLES + 1)]
    return [(0, _HEAD), *((start, start + _SAMPLE_SIZE) for start in starts)]


def _within(block: memoryview, offset: int, samples: list[tuple[int, int]]) -> bytes:
    """As much of the samples as lies in this block, which is at `offset` in the file."""
    first = bisect(samples, offset, key=itemgetter(1))
    last = bisect(samples, offset + len(block), key=itemgetter(0))
    return b"".join(
        block[max(start - offset, 0) : end - offset] for start, end in samples[first:last]
    )
