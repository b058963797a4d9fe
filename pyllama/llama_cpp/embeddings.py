"""Texts to embeddings, as nested lists."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from pyllama.llama_cpp.runtime import Runtime


def embed(
    runtime: Runtime,
    tokenize: Callable[[bytes], list[int]],
    texts: Sequence[str],
    normalize: bool,
    truncate: bool,
) -> tuple[list[Any], int]:
    """A vector for each text, or with no pooling one for each token, and the number of tokens."""
    if not runtime.settings.embedding:
        raise RuntimeError("Llama model must be created with embedding=True to call this method")
    embedder = runtime.embedder()
    limit, tokenized = min(runtime.n_batch, embedder.max_length), []
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"each input must be a str, not {type(text).__name__}")
        tokens = tokenize(text.encode())
        if len(tokens) > limit and not truncate:
            raise ValueError(f"Requested tokens ({len(tokens)}) exceed batch size of {limit}")
        tokenized.append(tokens[:limit])
    if not any(tokenized) and (runtime.pooling == "none" or not tokenized):
        return tokenized, 0
    if runtime.pooling == "rank":  # each text is a query and a document, and its "vector" the score
        rows: list[Any] = embedder.rank(None, tokenized).reshape(len(tokenized), -1).tolist()
    else:
        # With no pooling, a text with no tokens simply has no rows.
        given = list(filter(None, tokenized)) if runtime.pooling == "none" else tokenized
        rows = embedder.embed(given, bool(normalize)).tolist()
    bounds = [0, *accumulate(map(len, tokenized))]
    if runtime.pooling == "none":
        rows = [rows[start:stop] for start, stop in pairwise(bounds)]
    return rows, bounds[-1]
