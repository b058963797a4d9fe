"""A prompt of any kind as checked tokens: text, ids, pictures, or a list that mixes them.

A mixed list is read in runs of one kind. `["Look", ": ", image, 13, [5, 6]]` is the text "Look: ",
which is tokenized as one, then the picture's tokens, then the ids 13, 5 and 6.
"""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

from pyllama._support.checks import Prompt
from pyllama.core.media.chunks import MediaToken, check_whole_chunks, chunks_in
from pyllama.core.media.image import Image
from pyllama.core.model.native import NativeModel

_IDS = {int, bool}


def prompt_tokens(model: NativeModel, prompt: Prompt, first: bool, room: int | None) -> list[int]:
    """See `Model.prompt_tokens`. `room` is the most tokens to allow, or None for no limit."""
    tokenizer = model.tokenizer
    parts: Sequence[Any] = [prompt] if isinstance(prompt, Image) else prompt  # type: ignore[assignment]
    if not isinstance(parts, list | tuple) or _IDS.issuperset(map(type, parts)):
        return tokenizer.encode_prompt(prompt, first, room)
    tokens: list[int] = []
    for kind, run in itertools.groupby(parts, _kind):
        group = list(run)
        starts = first and not tokens
        if kind is str:
            tokens += tokenizer.encode_prompt("".join(group), starts, room)
        elif kind is int:
            tokens += _ids(model, group, room)
        elif kind is Image:
            tokens += tokenizer.start if starts else []
            for image in group:
                tokens += model.require_projector().tokens(image)
                tokenizer.check_fits(len(tokens), room)
        else:
            for ids in group:
                tokens += _ids(model, ids, room)
        tokenizer.check_fits(len(tokens), room)
    check_whole_chunks(tokens)
    return tokens


def _kind(part: object) -> type:
    if isinstance(part, bytes | bytearray):
        raise TypeError(
            "a list prompt holds text, token ids and Image, not bytes; decode text first, and "
            "give a picture's file as Image(data)"
        )
    if isinstance(part, numbers.Number) or part is None:
        return int  # even a float or None, so that the error says that ids must be integers
    return str if isinstance(part, str) else Image if isinstance(part, Image) else list


def _ids(model: NativeModel, ids: Any, room: int | None) -> list[int]:
    """Check a list of ids, which may have the tokens of pictures among them."""
    if not isinstance(ids, Sequence) and not hasattr(ids, "dtype"):
        raise TypeError(
            f"a list prompt holds text, token ids and pyllama.Image, not {type(ids).__name__}"
        )
    if not (chunks := chunks_in(ids)):
        return model.tokenizer.encode_prompt(ids, False, room)
    model.check_media(chunks)
    text_ids = [each for each in ids if type(each) is not MediaToken]
    model.tokenizer.encode_prompt(text_ids, False, room)  # only for its checks
    return [each if type(each) is MediaToken else int(each) for each in ids]
