"""Sets of integers as inclusive ranges, and ranges of code points as ranges of UTF-8 bytes."""

from collections.abc import Iterable, Iterator

Ranges = tuple[tuple[int, int], ...]

LAST_CODE_POINT = 0x10FFFF
SURROGATES = (0xD800, 0xDFFF)


def complement(ranges: Iterable[tuple[int, int]], top: int) -> Ranges:
    """The integers from 0 to `top` that are in none of the ranges, as sorted ranges."""
    gaps = []
    start = 0
    for first, last in [*sorted(ranges), (top + 1, top + 1)]:
        if start < first and start <= top:
            gaps.append((start, min(first - 1, top)))
        start = max(start, last + 1)
    return tuple(gaps)


def union(ranges: Iterable[tuple[int, int]], top: int) -> Ranges:
    """The integers from 0 to `top` that are in any of the ranges, as sorted and merged ranges."""
    return complement(complement(ranges, top), top)


def utf8_sequences(first: int, last: int) -> Iterator[Ranges]:
    """The UTF-8 of the code points from `first` to `last`, as sequences of ranges of bytes.

    There must be no surrogate among them. U+00E0 to U+0101 gives two sequences, since the second
    byte has another range after C3 than after C4:

        C3 followed by A0 to BF
        C4 followed by 80 to 81
    """
    cut = next((cut for cut in _cuts(first, last) if first < cut <= last), None)
    if cut is None:
        yield tuple(zip(chr(first).encode(), chr(last).encode(), strict=True))
    else:
        yield from utf8_sequences(first, cut - 1)
        yield from utf8_sequences(cut, last)


def _cuts(first: int, last: int) -> Iterator[int]:
    """The code points at which a new sequence may have to begin."""
    yield from (0x80, 0x800, 0x10000)  # where the encoding grows by a byte
    for trailing_bytes in range(1, len(chr(last).encode())):
        # Where an earlier byte varies, the later ones must run through all their values.
        block = 64**trailing_bytes
        if first // block != last // block:
            yield first + -first % block
            yield last + 1 - (last + 1) % block
