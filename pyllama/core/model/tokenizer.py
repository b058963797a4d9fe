"""Text to tokens and back."""

import numpy as np

from pyllama._support.checks import Prompt, Tokens, integer, token_array
from pyllama.core.model.vocabulary import MAX_TEXT, Vocabulary
from pyllama.errors import ContextFullError, NativeError
from pyllama.raw import ffi, lib
from pyllama.raw.types import pyllama_model_p

_ALWAYS_TOKENIZED = 1 << 18  # characters; with white space dropped, so many may be a few tokens


def _utf8(text: object) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"text must be str or bytes, not a {type(text).__name__}")
    data = text.encode() if isinstance(text, str) and len(text) <= MAX_TEXT else text
    if isinstance(data, str) or len(data) > MAX_TEXT:
        raise ValueError(f"the text is past the limit of {MAX_TEXT} bytes; split or shorten it")
    if data is text:
        try:
            data.decode()
        except UnicodeDecodeError as error:  # llama.cpp would replace the bytes, or throw
            raise ValueError(f"bytes must be UTF-8 text, or be decoded first: {error}") from None
    return bytes(data)


class Tokenizer:
    def __init__(self, model: pyllama_model_p, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._n_ctx_train = lib.llama_model_n_ctx_train(model.raw)
        bos = vocabulary.special.bos
        self.start = [bos] if bos is not None and lib.llama_vocab_get_add_bos(model.vocab) else []
        # The other kinds of tokenizer give their unknown token for what they cannot spell.
        spells_bytes = lib.LLAMA_VOCAB_TYPE_BPE, lib.LLAMA_VOCAB_TYPE_SPM
        drops_bytes = lib.llama_vocab_type(model.vocab) in spells_bytes
        self._missing_bytes = vocabulary.missing_bytes if drops_bytes else b""
        # SentencePiece and WordPiece tokenizers put a space before any text.
        try:
            probe = self.encode("a")
        except (ValueError, NativeError):  # no tokenizer, or one with no letters
            probe = []
        self._adds_space = b"".join(map(vocabulary.spelling, probe)) == b" a"

    def encode(self, text: object, add_special: bool = False, parse: bool = False) -> list[int]:
        return self._tokenize(self._with_losses_marked(_utf8(text)), add_special, parse)

    def _with_losses_marked(self, data: bytes) -> bytes:
        """Replace the characters that llama.cpp would drop, so that "10\\x1d5" is not "105"."""
        missing = self._missing_bytes
        if not missing or len(data.translate(None, missing)) == len(data):
            return data
        text = data.decode()
        lost = [each for each in set(text) if self._loses(each)]
        if not lost:
            return data
        for mark in "\N{REPLACEMENT CHARACTER}?":
            if not self._loses(mark):
                return text.translate(dict.fromkeys(map(ord, lost), mark)).encode()
        raise ValueError(f"this model has no token for {min(lost)!r}; take it out of the text")

    def _loses(self, character: str) -> bool:
        data = character.encode()
        if set(data).isdisjoint(self._missing_bytes):
            return False
        if character.isspace() and b" " in self._missing_bytes:  # it splits words at white space
            return False
        try:  # a longer token may still spell the whole character
            return not b"".join(map(self._vocabulary.spelling, self._tokenize(data))).decode()
        except (UnicodeDecodeError, NativeError):  # a part of it is left, or SentencePiece throws
            return True

    def _tokenize(self, data: bytes, add_special: bool = False, parse: bool = False) -> list[int]:
        count = -(len(data) + 8)  # enough, unless the tokenizer spells some bytes out
        while count < 0:
            tokens = np.empty(-count, np.int32)
            room = ffi.from_buffer("llama_token[]", tokens)
            count = lib.pyllama_tokenize(
                self._model, data, len(data), room, len(tokens), add_special, parse
            )
        return tokens[:count].tolist()  # type: ignore[no-any-return]

    def encode_continuation(self, text: object) -> list[int]:
        """Tokens that join on to earlier ones with nothing between."""
        # The space goes before a placeholder, which is then cut off again.
        for placeholder in (b"\n", b"\x01") if self._adds_space else ():
            lead, tokens = self.encode(placeholder), self.encode(placeholder + _utf8(text))
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return self.encode(text)

    def encode_part(self, text: str, follows_text: bool) -> list[int]:
        """A text of a prompt, which either follows a marker or goes on from another text."""
        return self.encode_continuation(text) if follows_text else self.encode(text)

    def decode(self, tokens: Tokens, special: bool) -> str:
        ids = token_array(tokens)
        source = ffi.from_buffer("llama_token[]", ids)
        size = -(8 * len(ids) + 1)
        while size < 0:
            text = bytearray(-size)
            room = ffi.from_buffer(text)
            size = lib.pyllama_detokenize(self._model, source, len(ids), room, len(text), special)
        start = 1 if self._adds_space and text.startswith(b" ") else 0
        return text[start:size].decode(errors="replace")

    def longest_text(self, room: int) -> int:
        """The most characters that are worth tokenizing for `room` tokens."""
        return max(room * self._vocabulary.longest_piece, _ALWAYS_TOKENIZED)

    def encode_prompt(self, prompt: Prompt, first: bool, room: int | None) -> list[int]:
        if not isinstance(prompt, str | bytes | bytearray):
            ids = token_array(prompt)
            self.check_fits(len(ids), room)
            for extreme in (min(ids), max(ids)) if ids else ():
                integer("a token id", extreme, 0, self._vocabulary.size - 1)
            return ids.tolist()
        if room is not None and len(prompt) > (longest := self.longest_text(room)):
            raise self._no_room(f"{len(prompt)} characters, past the limit of {longest}", room)
        tokens = self.start + self.encode(prompt) if first else self.encode_continuation(prompt)
        self.check_fits(len(tokens), room)
        return tokens

    def check_fits(self, count: int, room: int | None) -> None:
        if room is not None and count > room:
            raise self._no_room(f"{count} tokens", room)

    def _no_room(self, size: str, room: int) -> ContextFullError:
        # At the trained length a larger context gives no more room, or room that is of no use.
        arguments = [] if room == self._n_ctx_train else ["n_ctx"]
        return ContextFullError(
            f"the prompt has {size}, and there is room for {room} tokens", ["shorten it"], arguments
        )
