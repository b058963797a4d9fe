"""Copies of the tensors in llama.cpp's graphs, which `context/watch.cpp` hands over.

llama.cpp computes a graph for each micro-batch, and its tensors do not say which axis has the
tokens. With 9 heads of 64 numbers, and micro-batches of 512 tokens and then of 1:

    name            ggml's shapes                          after joining
    l_out-0         [1, 1, 512, 576], [1, 1, 1, 576]       [513, 576]
    Qcur-0          [1, 512, 9, 64],  [1, 1, 9, 64]        [513, 9, 64]
    kq_soft_max-0   [1, 9, 512, 512], [1, 9, 1, 768]       [9, 513, 768]

So tokens are on the outermost axis that is in use, except in attention, which has the heads there.
"""

import itertools
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from pyllama._support.block import block
from pyllama._support.no_effect import warn_no_effect

Array: TypeAlias = npt.NDArray[Any]
Parts: TypeAlias = dict[str, list[Array]]  # by name, a part for each micro-batch

_DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32}
_ATTENTION = re.compile(r"kq(_.*)?-\d+|kqv-\d+")
_LAYER_SUFFIX = re.compile(r"-\d+$")


def name_matcher(pattern: str | re.Pattern[str]) -> Callable[[str], bool]:
    """The pattern must match a whole name, with or without its layer's number."""
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"pattern must be a regular expression, not {type(pattern).__name__}")
    try:
        fullmatch = re.compile(pattern).fullmatch
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None
    return lambda name: bool(fullmatch(name) or fullmatch(_LAYER_SUFFIX.sub("", name)))


class Tensors(Mapping[str, Array]):
    """The tensors that were computed so far, by name."""

    def __init__(self, wants: Callable[[str], bool]) -> None:
        self.wants = wants
        self.decodes: list[Parts] = []
        self.unwanted: set[str] = set()

    def __getitem__(self, name: str) -> Array:
        if not (parts := [part for each in self.decodes for part in each.get(name, ())]):
            raise KeyError(name)
        return _joined(parts, axis=1 if _ATTENTION.fullmatch(name) else 0)

    def __contains__(self, name: object) -> bool:
        return any(name in each for each in self.decodes)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(itertools.chain.from_iterable(self.decodes)))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"<Tensors {list(self)}>"

    def warn_if_none_matched(self, pattern: object) -> None:
        names = self.unwanted.copy()
        if names and self.decodes and not any(self.decodes):
            known = ", ".join(sorted({_LAYER_SUFFIX.sub("", name) for name in names}))
            attention = "" if "kq_soft_max" in known else ". kq_soft_max needs flash_attn=False"
            warn_no_effect(f"watch({pattern!r:.80})", f"here: the graph has {known}{attention}")


class Watchers:
    """All who watch one context. C++ calls all methods but `adding`, from inside a decode."""

    def __init__(self) -> None:
        self._by_key: dict[int, Tensors] = {}
        self._keys = itertools.count()
        self._last_keys: list[int] = []
        self._version = 0

    @block
    def adding(self, tensors: Tensors) -> Generator[Tensors, None, None]:
        """Any thread may end the block, since C++ asks who is left at each decode."""
        key = next(self._keys)
        try:
            self._by_key[key] = tensors
            yield tensors
        finally:
            self._by_key.pop(key, None)

    def version(self) -> int:
        """A number that changes when the watchers do. It is -1 if there are none."""
        keys = list(self._by_key.copy())
        self._version += keys != self._last_keys
        self._last_keys = keys
        return self._version if keys else -1

    def wants(self, name: str) -> bool:
        wanted = False
        for tensors in self._by_key.copy().values():
            if tensors.wants(name):
                wanted = True
            else:
                tensors.unwanted.add(name)
        return wanted

    def sort(self, copies: list[tuple[Any, ...]]) -> list[tuple[list[Parts], Parts]]:
        """For each watcher, its list of decodes and what it gets of this one."""
        parts: Parts = {}
        for name, data, dtype, shape, strides, n_tokens, n_outputs in copies:
            array = np.ndarray(shape, _DTYPES[dtype], data, strides=strides)
            part = array[0] if _ATTENTION.fullmatch(name) else _by_token(array, n_tokens, n_outputs)
            parts.setdefault(name, []).append(part)
        return [
            (tensors.decodes, {name: each for name, each in parts.items() if tensors.wants(name)})
            for tensors in self._by_key.copy().values()
        ]


def _by_token(array: Array, n_tokens: int, n_outputs: int) -> Array:
    """The array with the tokens on its first axis. One that has none gets a first axis of 1."""
    while array.ndim > 1 and len(array) == 1:
        array = array[0]
    return array if array.ndim > 1 and len(array) in (n_tokens, n_outputs) else array[None]


def _joined(parts: list[Array], axis: int) -> Array:
    """Concatenate, and pad the other axes with zeros, since attention widens with the cache."""
    ndim = max(part.ndim for part in parts)
    # The part of a single token cannot show an axis of length 1 after its own, as for one head.
    parts = [np.expand_dims(part, tuple(range(1, 1 + ndim - part.ndim))) for part in parts]
    shape = np.max([part.shape for part in parts], axis=0)
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined, start = np.zeros(shape, parts[0].dtype), 0
    for part in parts:
        where = [slice(size) for size in part.shape]
        where[axis] = slice(start, start := start + part.shape[axis])
        joined[tuple(where)] = part
    return joined
