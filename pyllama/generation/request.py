"""What a caller asks for, checked once, on the caller's thread."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from pyllama._support.checks import instance, integer
from pyllama.chat.options import Chat
from pyllama.constraints.lark import Lark
from pyllama.core.model.adapter import AdapterSet
from pyllama.core.model.model import Model
from pyllama.core.sampling.sampler import GREEDY
from pyllama.core.sampling.sampling import Sampling

if TYPE_CHECKING:
    from pyllama.chat.format import PreparedChat

Messages: TypeAlias = Sequence[Any]
"""Dicts in OpenAI's shapes, or the openai package's objects."""
Tools: TypeAlias = Sequence[Any]
ToolChoice: TypeAlias = str | Mapping[str, Any]
ResponseFormat: TypeAlias = Mapping[str, Any] | type

MAX_STOPS = 1024
MAX_STOP_LENGTH = 4096


@dataclass(frozen=True, slots=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int | None
    sampling: Sampling
    stop: tuple[str, ...]
    conversation: str | None
    lark: Lark | None = None
    """A constraint of pyllama's own making, in place of the sampling's."""
    chat: "PreparedChat | None" = None
    dropped_messages: int = 0
    encoder_input: tuple[int, ...] = ()
    """Of an encoder-decoder model, whose `prompt` is then the decoder's first token."""
    adapters: AdapterSet | None = None
    """Of a request to an engine."""

    @classmethod
    def of(
        cls,
        prompt: Iterable[int],
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        conversation: str | None = None,
    ) -> Self:
        return cls(
            tuple(prompt),
            None if max_tokens is None else integer("max_tokens", max_tokens, 0, 2**63),
            GREEDY if sampling is None else instance("sampling", sampling, Sampling),
            _stop_strings(stop),
            None if conversation is None else instance("conversation", conversation, str),
        )

    def for_chat(
        self, model: Model, n_ctx: int, messages: Messages, drop_oldest: bool, **options: Any
    ) -> Self:
        """This request with a chat for its prompt. The options are those of `prepare`."""
        from pyllama.chat.format import prepare  # Jinja is slow to import

        chat = prepare(
            model, Chat(messages, drop_oldest=drop_oldest, **options), n_ctx, self.max_tokens
        )
        prompt = tuple(chat.prompt)
        return replace(
            self, prompt=prompt, lark=chat.lark, chat=chat, dropped_messages=chat.dropped_messages
        )


def _stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(stop, str):
        stop = [stop]
    if stop is not None and not isinstance(stop, list | tuple | set | frozenset):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r:.80}")
    stops = tuple(stop or ())
    if len(stops) > MAX_STOPS:
        raise ValueError(f"{len(stops)} stop strings are past the limit of {MAX_STOPS}")
    for each in stops:
        if not isinstance(each, str):
            raise TypeError(f"each stop must be a string, not {each!r:.80}")
        if not 1 <= len(each) <= MAX_STOP_LENGTH:
            raise ValueError(
                f"a stop string has 1 to {MAX_STOP_LENGTH} characters, not {len(each)}"
            )
    return stops
