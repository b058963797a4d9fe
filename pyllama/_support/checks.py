"""Argument checks whose errors name the argument, its value and what is allowed."""

import difflib
import numbers
import operator
from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

Tokens: TypeAlias = Sequence[int] | npt.NDArray[np.integer[Any]]
Logits: TypeAlias = npt.NDArray[np.float32]
Prompt: TypeAlias = str | bytes | Tokens | Sequence[Any]
"""Text, token ids, or a list of text, ids and `Image`."""
Kind = TypeVar("Kind")

INT32_MAX = 2**31 - 1
MAX_TOKENS = 2**26


def integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {value!r:.80}")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return value  # type: ignore[no-any-return]


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    if not low <= value <= high:  # type: ignore[operator]
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.80}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r:.80}")
    return value


def instance(name: str, value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOUaeiou" else "a"
        raise TypeError(f"{name} must be {article} {kind.__name__}, not {type(value).__name__}")
    return value


def known_names(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword argument that `owner` does not take, and suggest a similar name."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name[:80], known, n=1, cutoff=0.5)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise TypeError(f"{owner} has no parameter {name[:80]!r}; {hint}")


def token_array(tokens: Any) -> "array[int]":
    """A copy of the token ids as 32-bit integers. They are not checked against a vocabulary."""
    is_array = isinstance(tokens, np.ndarray)
    if not is_array and type(tokens) is not list:
        is_text = isinstance(tokens, str | bytes | bytearray)
        if is_text or not isinstance(tokens, Sequence):
            hint = "; get them with model.tokenize()" if is_text else ""
            raise TypeError(f"expected a sequence of token ids, not {type(tokens).__name__}{hint}")
    if is_array and (tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size)):
        raise TypeError(
            f"token ids must be a flat integer array, not {tokens.dtype} of shape {tokens.shape}"
        )
    if len(tokens) > MAX_TOKENS:
        raise ValueError(f"{len(tokens)} tokens are past the limit of {MAX_TOKENS} in one call")
    try:
        if not is_array:
            return array("i", tokens)
        narrow = tokens.astype(np.int32)  # this wraps around silently if an id is too large
        if narrow.dtype == tokens.dtype or (narrow == tokens).all():
            return array("i", narrow.tobytes())
    except TypeError as error:
        raise TypeError(f"token ids must be integers: {error}") from None
    except OverflowError:
        pass
    raise ValueError(f"token id {max(tokens, key=abs)} is not in any model's vocabulary")


def float_rows(name: str, values: Any) -> npt.NDArray[np.float32]:
    """A copy of a 2-D array of finite numbers."""
    try:
        rows = np.asarray(values)
    except ValueError as error:  # as for rows of different lengths
        raise ValueError(f"{name} must be a 2-D array: {error}") from None
    if rows.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be an array of numbers, not {type(values).__name__}")
    if rows.ndim != 2:
        raise ValueError(f"{name} must be a 2-D array, not one of shape {rows.shape}")
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, order="C")
    if not np.isfinite(rows).all():
        raise ValueError(f"{name} must have no NaN or infinity")
    return rows
