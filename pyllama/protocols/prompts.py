"""The prompts of `/v1/completions`, which are read as llama-server reads them.

There the caller renders the model's markup itself. So "<|im_start|>user" begins with a control
token, where the same text in a message of a chat stays text.
"""

import codecs
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from pyllama.core.model.model import Model, native_model
from pyllama.errors import ContextFullError

Parts: TypeAlias = list[str | int]
"""One prompt: texts and token ids, in any mixture."""

# Some control tokens swallow the white space around them, so a token may start this many bytes
# after the one before it ends.
_MOST_SKIPPED = 256


class Echo(NamedTuple):
    """A prompt that is sent back before its continuation."""

    text: str
    tokens: list[int]
    offsets: list[int]
    """The index in `text` at which each token starts."""


class _Span(NamedTuple):
    text: str | None
    """None where the caller gave ids."""
    tokens: list[int]


def each_prompt(given: Any, most: int) -> list[Parts]:
    """The prompts in the "prompt" field, of which there may be up to `most`.

    A list with a token id in it, such as [1, "Hello"], is one prompt. In any other list, such as
    ["Hello", [1, 2]], each item is a prompt.
    """
    if given == []:
        raise ValueError('"prompt" is an empty list')
    is_several = isinstance(given, list) and {*map(type, given)} <= {str, list}
    listed = given if is_several else [given]
    if len(listed) > most:
        raise ValueError(f'"prompt" has {len(listed)} prompts, past the limit of {most}')
    prompts: list[Any] = [[each] if isinstance(each, str) else each for each in listed]
    if not all(isinstance(each, list) and {*map(type, each)} <= {str, int} for each in prompts):
        raise TypeError(
            '"prompt" must be text, a list of token ids (integers) and texts, or a list of those'
        )
    return prompts


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    spans: list[_Span]

    def echo(self, model: Model) -> Echo:
        """Text comes back as it was written, and ids as the text that they stand for."""
        spelling = native_model(model).vocabulary.spelling
        whole, offsets = "", []
        for text, tokens in self.spans:
            pieces = [model.pieces[each] if text is None else spelling(each) for each in tokens]
            if text is None:  # `detokenize` drops the space that a tokenizer puts first
                text = (
                    b"".join(pieces).decode(errors="replace") if whole else model.detokenize(tokens)
                )
            offsets += [len(whole) + offset for offset in _offsets(text, pieces)]
            whole += text
        return Echo(whole, self.tokens, offsets)


def read_prompt(model: Model, parts: Parts, room: int | None) -> Prompt:
    """Tokenize a prompt. If it starts with text, it gets the BOS token that the model asks for.

    A prompt that is far too long for `room` tokens is refused before it is tokenized.
    """
    if room is not None:
        _check_size(model, parts, room)
    spans = []
    for kind, run in itertools.groupby(parts, type):
        group: list[Any] = list(run)
        if kind is int:
            spans.append(_Span(None, model.prompt_tokens(group)))
        else:
            spans += [
                _Span(text, model.tokenize(text, False, parse_special=True)) for text in group
            ]
    tokens, start = [token for span in spans for token in span.tokens], model.prompt_tokens("")
    # The text may spell BOS itself. llama-server would add a second, which harms the answer.
    if parts and isinstance(parts[0], str) and tokens[:1] != start:
        return Prompt(start + tokens, [_Span("", start), *spans])
    return Prompt(tokens, spans)


def _check_size(model: Model, parts: Parts, room: int) -> None:
    characters = sum(len(part) for part in parts if isinstance(part, str))
    if characters > native_model(model).tokenizer.longest_text(room):
        size = f"{characters} characters"
    elif len(parts) > room:
        size = f"{len(parts)} tokens or more"
    else:
        return
    raise ContextFullError(
        f"the prompt has {size}, and there is room for {room} tokens", ["shorten it"]
    )


def _offsets(text: str, pieces: Iterable[bytes]) -> Iterator[int]:
    """Where each piece starts in the text. One that the tokenizer added, like BOS, has no width."""
    data, decoder = text.encode(), codecs.getincrementaldecoder("utf-8")()
    position = characters = 0
    for piece in pieces:
        if not data.startswith(piece, position):
            piece = piece.removeprefix(b" ")  # SentencePiece puts one before each stretch of text
        start = data.find(piece, position, position + _MOST_SKIPPED + len(piece))
        if start < 0:
            start, piece = position, b""
        characters += len(decoder.decode(data[position:start]))
        yield characters
        characters += len(decoder.decode(piece))
        position = start + len(piece)
