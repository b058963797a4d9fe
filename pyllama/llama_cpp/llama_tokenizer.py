"""Tokenizers, which work on bytes."""

import abc
import operator
import os
from collections.abc import Sequence
from typing import Any, Self

from pyllama import Model
from pyllama.llama_cpp.runtime import runtime_of


class BaseLlamaTokenizer(abc.ABC):
    @abc.abstractmethod
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        """The tokens of UTF-8 text. With `special`, a control token's spelling is that token."""

    @abc.abstractmethod
    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """What `tokens` add to the text of `prev_tokens`. `special` spells control tokens out."""


class LlamaTokenizer(BaseLlamaTokenizer):
    """The tokenizer in the file of a `Llama` or of a `Model`."""

    def __init__(self, llama: object) -> None:
        self._model = llama if isinstance(llama, Model) else runtime_of(llama).model

    @classmethod
    def from_ggml_file(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Model(path, vocab_only=True))

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        # Programs cut a text's tokens anywhere, and tokenize the bytes of what is left.
        whole = text.decode(errors="replace") if isinstance(text, bytes) else text
        return self._model.tokenize(whole, bool(add_bos), bool(special))

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        model, ids = self._model, list(map(operator.index, tokens))
        pieces = model.pieces
        if wrong := [token for token in ids if not 0 <= token < len(pieces)]:
            raise ValueError(f"a token id must be from 0 to {len(pieces) - 1}, not {wrong[0]}")
        text = b"".join(
            pieces[token] or (model.detokenize([token], special=True).encode() if special else b"")
            for token in ids
        )
        # SentencePiece puts a space before a text, which is no part of it.
        return text.removeprefix(b" ") if ids[:1] == [model.special_tokens.bos] else text

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text.encode(errors="ignore"), add_bos, special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


class LlamaHFTokenizer(BaseLlamaTokenizer):
    """A tokenizer of the transformers library."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf_tokenizer = hf_tokenizer

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str) -> Self:
        from transformers import AutoTokenizer  # type: ignore[import-not-found, unused-ignore]

        return cls(AutoTokenizer.from_pretrained(pretrained_model_name_or_path))

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return list(self.hf_tokenizer.encode(text.decode(), add_special_tokens=add_bos))

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        earlier = [] if prev_tokens is None else list(prev_tokens)
        start, whole = (
            str(self.hf_tokenizer.decode(ids, skip_special_tokens=not special)).encode()
            for ids in (earlier, [*earlier, *tokens])
        )
        return whole[len(start) :]
