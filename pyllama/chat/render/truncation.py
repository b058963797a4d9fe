"""Making a long chat fit, by leaving out its oldest turns.

A turn runs from one user message to the next. What remains after a cut has to be decoded again, so
cuts are made only at a few of the turns. Which ones depends on nothing but the messages before
them, so the next request finds the same cut, and the cache, with no state kept in between.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from pyllama.chat.render.messages import normalize_messages, normalize_tools
from pyllama.chat.render.pictures import Pictures
from pyllama.core.model.model import Model
from pyllama.errors import ContextFullError

Messages = list[dict[str, Any]]

_KEPT_ROLES = ("system", "developer")
_MARKUP_TOKENS = 4  # about what a template puts around a message
_PICTURE_TOKENS = 256  # a guess, so that a picture that is dropped is never decoded


class _HasPrompt(Protocol):
    @property
    def prompt(self) -> list[int]: ...


PreparedChat = TypeVar("PreparedChat", bound=_HasPrompt)


def prepare_latest(
    model: Model,
    given: Sequence[Any],
    tools: Sequence[Any] | None,
    prepare: Callable[[Messages], PreparedChat],
    n_ctx: int,
    max_tokens: int | None,
    pictures: Pictures,
) -> tuple[PreparedChat, int]:
    """The chat with room for an answer, or else its last turn; and how many messages that omits."""
    messages = normalize_messages(given)
    answer_room = n_ctx // 4 if max_tokens is None else min(max_tokens, n_ctx // 4)
    sizes = [_size(model, message, n_ctx, pictures) for message in messages]
    fixed = len(model.tokenize(str(normalize_tools(tools)))) if tools else 0
    fixed += sizes[0] if messages[0]["role"] in _KEPT_ROLES else 0
    cuts = _cuts(messages, sizes, step=max((n_ctx - fixed) // 4, 1))
    prepared: dict[int, PreparedChat] = {}

    def fits(cut: int) -> bool:
        try:
            prepared[cut] = prepare(_from(messages, cut))
        except ContextFullError:
            return False
        return len(prepared[cut].prompt) + answer_room < n_ctx

    # From the end, in growing strides, so that little more is rendered than fits.
    last, stride = len(cuts) - 1, 4
    while (first := max(last - stride, 0)) < last and fits(cuts[first]):
        last, stride = first, stride * 2
    cut = cuts[bisect.bisect_left(cuts, True, min(first + 1, last), last, key=fits)]
    kept = _from(messages, cut)
    return prepared.get(cut) or prepare(kept), len(messages) - len(kept)


def first_kept(messages: Messages, dropped: int) -> int:
    """Where the messages go on after that many were left out; 0 if none was."""
    droppable = [i for i, message in enumerate(messages) if message["role"] not in _KEPT_ROLES]
    return droppable[dropped] if dropped else 0


def _from(messages: Messages, cut: int) -> Messages:
    return [each for each in messages[:cut] if each["role"] in _KEPT_ROLES] + messages[cut:]


def _size(model: Model, message: dict[str, Any], n_ctx: int, pictures: Pictures) -> int:
    """Roughly its tokens. Only the distance between cuts depends on it, which is under n_ctx."""
    calls = [str(call["function"]) for call in message.get("tool_calls") or ()]
    text = " ".join([message["role"], str(message.get("content") or ""), *calls])
    pieces = pictures.split(text)
    texts = [piece for piece in pieces if isinstance(piece, str)]
    shown = _PICTURE_TOKENS * (len(pieces) - len(texts))
    return len(model.tokenize("".join(texts)[: 8 * n_ctx])) + shown + _MARKUP_TOKENS


def _cuts(messages: Messages, sizes: list[int], step: int) -> list[int]:
    """The start, then turns that are at least `step` tokens apart, and the last turn."""
    cuts, previous, passed = [0], 0, 0
    for start in _turn_starts(messages):
        turn = zip(messages[previous:start], sizes[previous:start], strict=True)
        passed += sum(size for message, size in turn if message["role"] not in _KEPT_ROLES)
        previous = start
        if passed >= step:
            cuts.append(start)
            passed = 0
    return [*cuts, previous] if passed else cuts


def _turn_starts(messages: Messages) -> list[int]:
    """The user messages, but for those between a tool call and its result."""
    starts: list[int] = []
    caller_of: dict[object, int] = {}
    latest_caller = len(messages)
    for index, message in enumerate(messages):
        if message["role"] == "user":
            starts.append(index)
        elif message["role"] == "tool":
            caller = caller_of.get(message.get("tool_call_id"), latest_caller)
            del starts[bisect.bisect(starts, caller) :]
        for call in message.get("tool_calls") or ():
            latest_caller = index
            caller_of[call.get("id")] = index
    return starts
