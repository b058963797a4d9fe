"""Text to tokens and back, by llama.cpp's tokenizer, with two of its surprises taken out.

- SentencePiece and WordPiece put a space before any text. So "foot" and "ball", tokenized one
  after the other, would read "foot ball". `encode_continuation("ball")` leaves that space out.
- A vocabulary may have no token for some byte, and llama.cpp then drops the character. That would
  make "105" of "10\\x1d5". `encode` writes U+FFFD in place of such a character.
"""

import numpy as np

from pyllama._support.checks import Prompt, Tokens, integer, token_array
from pyllama.core.model.vocabulary import MAX_TEXT, Vocabulary
from pyllama.errors import ContextFullError, NativeError
from pyllama.raw import ffi, lib
from pyllama.raw.types import pyllama_model_p

# A text of up to this many characters is never refused by its length alone. Some tokenizers drop
# white space, so even a long text may be only a few tokens.
_ALWAYS_TOKENIZED = 1 << 18


def _utf8(text: object) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"text must be str or bytes, not {type(text).__name__}")
    data = text.encode() if isinstance(text, str) and len(text) <= MAX_TEXT else text
    if isinstance(data, str) or len(data) > MAX_TEXT:
        raise ValueError(f"the text is past the limit of {MAX_TEXT} bytes; split or shorten it")
    if data is text:  # the caller gave bytes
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
        # The tokens that begin a sequence: BOS if the model asks for it, or else none.
        self.start = [bos] if bos is not None and lib.llama_vocab_get_add_bos(model.vocab) else []
        # Only these two kinds drop what they cannot spell. The others give their unknown token.
        spells_bytes = lib.LLAMA_VOCAB_TYPE_BPE, lib.LLAMA_VOCAB_TYPE_SPM
        drops_bytes = lib.llama_vocab_type(model.vocab) in spells_bytes
        self._missing_bytes = vocabulary.missing_bytes if drops_bytes else b""
        # Find out whether this tokenizer puts a space before a text, by trying it.
        try:
            probe = self.encode("a")
        except (ValueError, NativeError):  # no tokenizer, or one with no letters
            probe = []
        self._adds_space = b"".join(map(vocabulary.spelling, probe)) == b" a"

    def encode(self, text: object, add_special: bool = False, parse: bool = False) -> list[int]:
        return self._tokenize(self._with_losses_marked(_utf8(text)), add_special, parse)

    def _with_losses_marked(self, data: bytes) -> bytes:
        """Replace each character that llama.cpp would drop by U+FFFD, or failing that by "?"."""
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
        """Whether tokenizing would drop this character, or some of its bytes."""
        data = character.encode()
        if set(data).isdisjoint(self._missing_bytes):
            return False
        if character.isspace() and b" " in self._missing_bytes:
            return False  # a tokenizer with no token for a space drops white space by design
        try:  # a longer token may still spell the whole character
            return not b"".join(map(self._vocabulary.spelling, self._tokenize(data))).decode()
        except (UnicodeDecodeError, NativeError):  # some bytes are gone, or SentencePiece throws
            return True

    def _tokenize(self, data: bytes, add_special: bool = False, parse: bool = False) -> list[int]:
        # A negative count is the room that is needed. A token for each byte mostly does.
        count = -(len(data) + 8)
        while count < 0:
            tokens = np.empty(-count, np.int32)
            room = ffi.from_buffer("llama_token[]", tokens)
            count = lib.pyllama_tokenize(
                self._model, data, len(data), room, len(tokens), add_special, parse
            )
        return tokens[:count].tolist()  # type: ignore[no-any-return]

    def encode_continuation(self, text: object) -> list[int]:
        """Tokens that join on to earlier ones with nothing between."""
        # We put a character before the text, to take the added space, and then cut off its tokens.
        # That fails if the character merges with the text into one token, so there are two to try.
        for placeholder in (b"\n", b"\x01") if self._adds_space else ():
            prefix, tokens = self.encode(placeholder), self.encode(placeholder + _utf8(text))
            if tokens[: len(prefix)] == prefix:
                return tokens[len(prefix) :]
        return self.encode(text)

    def encode_part(self, text: str, follows_text: bool) -> list[int]:
        """Tokenize one text of a templated prompt.

        After a marker, the text gets the tokenizer's usual leading space, as it would if llama.cpp
        tokenized the whole prompt. After other text it does not.
        """
        return self.encode_continuation(text) if follows_text else self.encode(text)

    def decode(self, tokens: Tokens, special: bool) -> str:
        ids = token_array(tokens)
        source = ffi.from_buffer("llama_token[]", ids)
        size = -(8 * len(ids) + 1)  # a negative size is the room that is needed; this is a guess
        while size < 0:
            text = bytearray(-size)
            room = ffi.from_buffer(text)
            size = lib.pyllama_detokenize(self._model, source, len(ids), room, len(text), special)
        start = 1 if self._adds_space and text.startswith(b" ") else 0
        return text[start:size].decode(errors="replace")

    def longest_text(self, room: int) -> int:
        """A length in characters, past which a text is taken to have more than `room` tokens."""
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
        # Raising n_ctx is no cure at the model's trained length, since it cannot read further.
        arguments = [] if room == self._n_ctx_train else ["n_ctx"]
        return ContextFullError(
            f"the prompt has {size}, and there is room for {room} tokens", ["shorten it"], arguments
        )
