"""The tiny model in NumPy: what the answers should be, with no llama.cpp and no cache."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyllama.testing.models.llama import HEAD_SIZE, LAYERS, WIDTH, RandomWeights, llama_weights

Floats = NDArray[np.float32]

MAX_LENGTH = 256
TOLERANCE = 0.01  # llama.cpp keeps its cache in F16; one wrong token moves a logit by far more
# A control vector. llama.cpp cannot steer layer 0.
DIRECTIONS = np.outer(range(LAYERS), np.cos(range(WIDTH))).astype(np.float32)

_WEIGHTS = {name[: -len(".weight")]: w.T for name, w in llama_weights(RandomWeights(0)).items()}
_ANGLES = np.arange(MAX_LENGTH)[:, None] / 10000 ** (np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
_ROPE_ROTATIONS = np.exp(1j * _ANGLES).astype(np.complex64)
_CAUSAL = np.triu(np.full((MAX_LENGTH, MAX_LENGTH), -np.inf, np.float32), 1)


def expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:  # not `assert`, which `python -O` drops
        raise AssertionError(f"{what} is {actual!r}, and should be {expected!r}")


def check_close(found: Floats, expected: Floats, what: str) -> None:
    expect(found.shape, expected.shape, f"the shape of {what}")
    if not (error := np.abs(found - expected).max()) <= TOLERANCE:
        raise AssertionError(f"{what} are off by {error:.3f}")


def check_logits(logits: Floats, tokens: Sequence[int]) -> None:
    check_close(logits, all_logits(tuple(tokens))[-1], f"the logits after {list(tokens)}")


def check_greedy(prompt: Sequence[int], chosen: Sequence[int], steering: float = 0) -> None:
    """Each chosen token must be the likeliest after those before it, or tie with it."""
    if chosen:
        rows = all_logits((*prompt, *chosen[:-1]), steering)[len(prompt) - 1 :]
        if (rows.max(axis=1) - rows[np.arange(len(chosen)), list(chosen)]).max() > 2 * TOLERANCE:
            raise AssertionError(f"{list(chosen)} is not the greedy answer to {list(prompt)}")


def check_logprob(prompt: Sequence[int], continuation: Sequence[int], logprob: float) -> None:
    rows = all_logits((*prompt, *continuation[:-1]))[len(prompt) - 1 :]
    each = rows[np.arange(len(rows)), list(continuation)] - np.logaddexp.reduce(rows, axis=1)
    if not abs(each.sum() - logprob) <= 2 * TOLERANCE * len(rows):
        raise AssertionError(f"{list(continuation)} after {list(prompt)} does not score {logprob}")


def greedy_text(length: int) -> list[int]:
    """A token and its greedy continuation, with no choice close enough for rounding to change."""
    for first in range(256):
        text = [first]
        while len(text) < length:
            logits = all_logits(tuple(text))[-1]
            second, best = np.argsort(logits)[-2:]
            if logits[best] - logits[second] < TOLERANCE:
                break
            text.append(int(best))
        else:
            return text
    raise ValueError(f"every text of {length} tokens has a near tie; ask for a shorter one")


@functools.lru_cache(maxsize=8192)
def all_logits(tokens: tuple[int, ...], steering: float = 0) -> Floats:
    """The logits after each of `tokens`, one row for each. `steering` scales `DIRECTIONS`."""
    return _normed(hidden_states(tokens, steering)[-1], "output_norm") @ _WEIGHTS["output"]


def hidden_states(tokens: Sequence[int], steering: float = 0) -> Floats:
    """The input of each layer, and then the output of the last."""
    count = len(tokens)
    states = [state := _WEIGHTS["token_embd"].T[list(tokens)]]
    for layer in range(LAYERS):
        block = f"blk.{layer}."
        normed = _normed(state, block + "attn_norm")
        queries, keys, values = (normed @ _WEIGHTS[f"{block}attn_{part}"] for part in "qkv")
        heads = _rotated(queries.reshape(count, -1, HEAD_SIZE).swapaxes(0, 1))
        attention = np.exp(heads @ _rotated(keys).T / HEAD_SIZE**0.5 + _CAUSAL[:count, :count])
        mixed = attention @ values / attention.sum(axis=2, keepdims=True)
        state = state + mixed.swapaxes(0, 1).reshape(count, WIDTH) @ _WEIGHTS[block + "attn_output"]
        normed = _normed(state, block + "ffn_norm")
        gate, up = normed @ _WEIGHTS[block + "ffn_gate"], normed @ _WEIGHTS[block + "ffn_up"]
        state = state + (gate / (1 + np.exp(-gate)) * up) @ _WEIGHTS[block + "ffn_down"]
        states.append(state := state + steering * DIRECTIONS[layer])
    return np.array(states)


def _normed(rows: Floats, name: str) -> Floats:
    scale = np.sqrt((rows * rows).sum(axis=1, keepdims=True) / WIDTH + 1e-5)
    return rows / scale * _WEIGHTS[name]  # type: ignore[no-any-return]


def _rotated(rows: Floats) -> Floats:
    return (rows.view(np.complex64) * _ROPE_ROTATIONS[: rows.shape[-2]]).view(np.float32)  # type: ignore[no-any-return]
