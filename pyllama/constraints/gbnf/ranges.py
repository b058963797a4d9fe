"""Sets of integers as inclusive ranges, and ranges of code points as ranges of UTF-8 bytes."""

from collections.abc import Iterable, Iterator

Ranges = tuple[tuple[int, int], ...]

LAST_CODE_POINT = 0x10FFFF
SURROGATES = (0xD800, 0xDFFF)


def complement(ranges: Iterable[tuple[int, int]], top: int) -> Ranges:
    """What lies from 0 to `top` and in none of the ranges, in order."""
    gaps = []
    start = 0
    for first, last in [*sorted(ranges), (top + 1, top + 1)]:
        if start < first and start <= top:
            gaps.append((start, min(first - 1, top)))
        start = max(start, last + 1)
    return tuple(gaps)


def union(ranges: Iterable[tuple[int, int]], top: int) -> Ranges:
    """What lies from 0 to `top` and in one of the ranges, in order."""
    return complement(complement(ranges, top), top)


def utf8_sequences(first: int, last: int) -> Iterator[Ranges]:
    """Split code points, none a surrogate, into runs in which each byte has a range of its own."""
    cut = next((cut for cut in _cuts(first, last) if first < cut <= last), None)
    if cut is None:
        yield tuple(zip(chr(first).encode(), chr(last).encode(), strict=True))
    else:
        yield from utf8_sequences(first, cut - 1)
        yield from utf8_sequences(cut, last)


def _cuts(first: int, last: int) -> Iterator[int]:
    yield from (0x80, 0x800, 0x10000)  # where the encoding grows by a byte
    for trailing_bytes in range(1, len(chr(last).encode())):
        # Where an earlier byte varies, the later ones must run through all their values.
        block = 64**trailing_bytes
        if first // block != last // block:
            yield first + -first % block
            yield last + 1 - (last + 1) % block
