"""Arrays that stand in for the pointers which C hands out, and know when they have gone stale.

    logits = lib.llama_get_logits_ith(ctx, -1)
    len(logits), logits[5], numpy.asarray(logits)
    logits[len(logits)]                              # IndexError
    lib.llama_decode(ctx, batch)
    logits[5]                                        # ClosedError

The memory under a view is not freed while the view, or anything that was made from it, exists.
Each back end has a subclass, which acts like that back end's own pointers.
"""

import operator
from collections.abc import Iterator
from typing import Any

from pyllama.errors import ClosedError


class Source:
    """Where the memory of some views comes from."""

    stale = ""
    """Empty while the views are valid, and then the message of the error."""

    def wrote(self, offset: int, size: int) -> None:
        """Called after an assignment to these bytes."""

    def assigned(self, place: object, value: Any) -> None:
        """Called after a pointer was stored, which must stay valid while it is there."""

    def follow(self, item: Any) -> Any:
        """What a view gives for an item, which may be a pointer to another array."""
        return item


class View:
    _items: Any  # the back end's own array
    _count: int
    _item_size: int
    _offset: int  # in bytes, from the start of the source's memory
    _is_null: bool
    _source: Source

    def __bool__(self) -> bool:
        return not self._is_null

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self._range(slice(None))
        return map(self._source.follow, self._items) if self._follows else iter(self._items)

    def __getitem__(self, key: Any) -> Any:
        if key.__class__ is slice:
            return self._slice(self._range(key))
        if self._source.stale or not 0 <= key < self._count:
            raise self._error(f"index {key}")
        return self._source.follow(self._items[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if key.__class__ is slice:
            indices, values = self._range(key), list(value)
            if len(values) != len(indices):
                raise ValueError(f"the slice has {len(indices)} items, and was given {len(values)}")
        elif self._source.stale or not 0 <= key < self._count:
            raise self._error(f"index {key}")
        else:
            indices, values = range(key, key + 1), [value]
        for index, each in zip(indices, values, strict=True):
            self._store(index, each)
        if indices:
            size = (indices[-1] + 1 - indices[0]) * self._item_size
            self._source.wrote(self._offset + indices[0] * self._item_size, size)

    def __repr__(self) -> str:
        state = "null" if self._is_null else "stale" if self._source.stale else f"of {self._count}"
        return f"<checked array {state}>"

    @property
    def _follows(self) -> bool:
        return type(self._source).follow is not Source.follow

    def _slice(self, indices: range) -> Any:
        raise NotImplementedError

    def _store(self, index: int, value: Any) -> None:
        self._items[index] = value = plain(value)
        if not isinstance(value, int | float):
            self._source.assigned(self._address_of(index), value)

    def _address_of(self, index: int) -> int:
        raise NotImplementedError

    def _range(self, key: slice) -> range:
        """As in C, nothing counts from the end. Unlike a list, a view cuts no slice short."""
        start = operator.index(key.start or 0)
        stop = self._count if key.stop is None else operator.index(key.stop)
        if self._source.stale or self._is_null or not (start >= 0 and 0 <= stop <= self._count):
            raise self._error(f"the slice {start}:{stop}")
        if key.step is not None and key.step < 1:
            raise ValueError("the step of a slice must be positive")
        return range(start, stop, key.step or 1)

    def _error(self, what: str) -> Exception:
        if self._source.stale:
            return ClosedError(self._source.stale)
        if self._is_null:
            return ValueError("this pointer is null; test it with `if` before you read it")
        return IndexError(f"{what} is outside this array of {self._count} items")

    def __plain__(self) -> Any:
        if self._source.stale:
            raise ClosedError(self._source.stale)
        return self._items


def plain(value: Any) -> Any:
    """The back end's own object for a view or an owned struct. Any other value is returned."""
    unwrap = getattr(type(value), "__plain__", None)
    return unwrap(value) if unwrap else value
