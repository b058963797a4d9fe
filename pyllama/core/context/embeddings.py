"""Texts to vectors, and pairs of texts to scores.

A reranker reads a query and a document as one text. For BERT that is
`[CLS] query [SEP] document [SEP]`, and a model with a rerank template has that filled in. With
`truncate`, a pair that is too long loses the end of its document and keeps the tokens that close
it, here the last `[SEP]`, because the model was trained to see those and may pool them.
"""

import bisect
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import numpy.typing as npt

from pyllama._support.cancellation import cancellation_point
from pyllama._support.checks import Prompt, instance, token_array
from pyllama.core.context.abort import Abort, flag_of
from pyllama.core.context.native import NativeContext
from pyllama.core.model.markers import Markers
from pyllama.core.model.native import NativeModel
from pyllama.errors import ContextFullError, NativeError
from pyllama.raw import ffi, lib

_PLACEHOLDER = re.compile(r"(\{query\}|\{document\})")
# llama.cpp ends these rerankers with a softmax over "yes" and "no". All others give a logit.
_GIVE_PROBABILITIES = ("qwen3", "qwen3vl")


class Tokenized(list["array[int]"]):
    """The tokens of each text, or of each pair. `embed` and `rank` take them as they are."""


class EmbeddingTokenizer:
    """Makes the tokens for `embed` and `rank`, and refuses what does not fit in `room`.

    It does not use the context, so any thread may call it while the model is open.
    `sizes_to_raise` are the context's arguments that the error for a long text suggests.
    """

    def __init__(self, model: NativeModel, room: int, sizes_to_raise: list[str]) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._room, self._sizes_to_raise = room, sizes_to_raise

    def texts(self, texts: Sequence[Prompt], truncate: bool) -> Tokenized:
        if isinstance(texts, Tokenized):
            return texts
        if isinstance(texts, str | bytes):
            raise TypeError("embed takes a list of texts; put a single one in a list")
        _, closing = _special_tokens_around(self._model)
        tokenized = Tokenized()
        for index, text in enumerate(texts):
            cancellation_point()
            name, is_text = f"text {index}", isinstance(text, str | bytes)
            if isinstance(text, str | bytes):
                text = self._tokenizer.encode(self._bounded(name, text, truncate), add_special=True)
            ids = token_array(text)
            if not ids:
                raise ValueError(f"{name} is empty, and has no embedding")
            if truncate and len(ids) > self._room:
                kept = closing if is_text else []  # the model may pool this very token
                ids = ids[: self._room - len(kept)] + array("i", kept)
            tokenized.append(self._fitting(name, ids))
        return tokenized

    def pairs(
        self,
        query: str | None,
        documents: Sequence[Prompt] | Tokenized,
        truncate: bool,
        max_document_tokens: int | None = None,
    ) -> Tokenized:
        """A document loses what it has past `max_document_tokens`, even without `truncate`."""
        if isinstance(documents, Tokenized):
            return documents
        if isinstance(documents, str | bytes):
            raise TypeError("rank takes a list of documents; put a single one in a list")
        if query is None:  # each document is a whole pair
            return self.texts(documents, truncate)
        query = instance("query", query, str)
        if len(query) > self._tokenizer.longest_text(self._room):
            raise self._too_long("the query", f"{len(query)} characters")
        pair = _pair_format(self._model, query)
        empty, tokenized = pair(""), Tokenized()
        length = self._room if truncate else sys.maxsize
        if max_document_tokens is not None:
            length = min(length, len(empty) + max_document_tokens)
        for index, document in enumerate(documents):
            cancellation_point()
            name = f"document {index}"
            text = self._bounded(name, instance(name, document, str), length <= self._room)
            ids = pair(str(text))
            if len(ids) > length:
                ids = self._cut_pair(ids, empty, length)
            tokenized.append(self._fitting(f"the query with {name}", token_array(ids)))
        return tokenized

    def start_of(self, text: str, count: int) -> str:
        """As much of the text's start as makes at most `count` tokens."""

        def tokens_before(end: int) -> int:
            cancellation_point()
            return len(self._tokenizer.encode(text[:end]))

        longest = min(len(text), self._tokenizer.longest_text(count))
        if tokens_before(longest) <= count:
            return text[:longest]
        return text[: bisect.bisect_right(range(1, longest), count, key=tokens_before)]

    def _cut_pair(self, whole: list[int], empty: list[int], length: int) -> list[int]:
        """Cut the end off the document in the pair `whole`, and keep the tokens that follow it.

        `empty` is the same pair with an empty document. What both end with is not the document's.
        """
        if len(empty) >= self._room:
            raise ContextFullError(
                f"the query takes all the {self._room} tokens that this context has", ["shorten it"]
            )
        closing = 0
        while closing < len(empty) - 1 and whole[-1 - closing] == empty[-1 - closing]:
            closing += 1
        return whole[: length - closing] + whole[len(whole) - closing :]

    def _bounded(self, name: str, text: str | bytes, truncate: bool) -> str | bytes:
        """Refuse or cut a text that cannot possibly fit, before time is spent on tokenizing it."""
        longest = self._tokenizer.longest_text(self._room)
        if len(text) <= longest:
            return text
        if not truncate:
            raise self._too_long(name, f"{len(text)} characters, past the limit of {longest}")
        start = text[:longest]
        return start.decode(errors="ignore") if isinstance(start, bytes) else start

    def _fitting(self, name: str, ids: "array[int]") -> "array[int]":
        if len(ids) > self._room:
            raise self._too_long(name, f"{len(ids)} tokens")
        return ids

    def _too_long(self, name: str, size: str) -> ContextFullError:
        problem = f"{name} has {size}, and this context embeds up to {self._room} tokens"
        return ContextFullError(problem, ["split it"], ["truncate", *self._sizes_to_raise])


def compute_rows(
    native: NativeContext, texts: Tokenized, width: int, abort: Abort | None
) -> npt.NDArray[np.float32]:
    """A row of `width` numbers for each text, or for each token if the context does not pool."""
    lengths = list(map(len, texts))
    pooled = lib.llama_pooling_type(native.raw) != lib.LLAMA_POOLING_TYPE_NONE
    rows = np.empty((len(lengths) if pooled else sum(lengths), width), np.float32)
    source = ffi.from_buffer("llama_token[]", bytearray().join(texts))
    target = ffi.from_buffer("float[]", rows)
    lib.pyllama_embed(native.pointer, source, lengths, len(lengths), target, width, flag_of(abort))
    if not np.isfinite(rows).all():
        raise NativeError("the embeddings hold NaN or infinity: the model file is damaged")
    return rows


def scale_to_unit_length(rows: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    """Change the rows in place, and return them."""
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
    return rows


def probabilities(model: NativeModel, scores: npt.NDArray[np.float32]) -> npt.NDArray[np.float64]:
    """A reranker's raw scores as numbers from 0 to 1, in the same order."""
    exact = scores.astype(np.float64)
    if model.architecture in _GIVE_PROBABILITIES:
        return exact
    return np.exp(-np.logaddexp(0, -exact))  # the sigmoid, in a form that cannot overflow


def _special_tokens_around(model: NativeModel) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after a text."""
    both = model.tokenizer.encode("", add_special=True)
    is_word_piece = lib.llama_vocab_type(model.pointer.vocab) == lib.LLAMA_VOCAB_TYPE_WPM
    # WordPiece always opens with [CLS], whatever the file says about adding BOS.
    opening = 1 if is_word_piece else len(model.tokenizer.start)
    return both[:opening], both[opening:]


def _pair_format(model: NativeModel, query: str) -> Callable[[str], list[int]]:
    """A function from a document to the tokens of the query paired with that document."""
    encode, vocab = model.tokenizer.encode, model.pointer.vocab
    if template := model.metadata.get("tokenizer.chat_template.rerank"):
        fill = partial(_fill_template, model, Markers(model.vocabulary, template), template)
        return lambda document: fill({"{query}": query, "{document}": document})
    opening, closing = _special_tokens_around(model)
    first = opening + encode(query) + closing
    # RoBERTa's family doubles the separator, and BERT's does not.
    is_word_piece = lib.llama_vocab_type(vocab) == lib.LLAMA_VOCAB_TYPE_WPM
    if lib.llama_vocab_get_add_sep(vocab) and not is_word_piece:
        first.append(lib.llama_vocab_sep(vocab))
    return lambda document: first + encode(document) + closing


def _fill_template(
    model: NativeModel, markers: Markers, template: str, texts: dict[str, str]
) -> list[int]:
    """The tokens of the template, with `texts` in place of its placeholders.

    The template's markers become tokens before the texts go in. So a document that spells a
    marker, such as `<|im_end|>`, stays text.
    """
    parts = markers.split(template, partial(_PLACEHOLDER.sub, lambda found: texts[found[0]]))
    tokens: list[int] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            follows_text = index > 0 and isinstance(parts[index - 1], str)
            tokens += model.tokenizer.encode_part(part, follows_text)
        else:
            tokens.append(part)
    return tokens
