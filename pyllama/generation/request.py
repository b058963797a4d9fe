"""What a caller asks for, as one value, and the step that turns it into tokens.

`Engine.submit`, `Engine.chat`, `Session.chat`, an HTTP body and a line of a batch file all make a
`Request`. `prepare` then tokenizes its prompt, or renders its chat, on the caller's thread, so
that a bad request raises there.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING

from pyllama._support.checks import Prompt, instance, integer, known_names
from pyllama.chat.options import Chat, ChatOptions, Messages
from pyllama.core.media.chunks import chunk_around
from pyllama.core.model.adapter import Adapters
from pyllama.core.model.model import Model
from pyllama.core.sampling.sampler import GREEDY
from pyllama.core.sampling.sampling import Sampling
from pyllama.errors import ContextFullError

if TYPE_CHECKING:
    from pyllama.chat.format import PreparedChat
    from pyllama.constraints.lark import Lark

MAX_STOPS = 1024
MAX_STOP_LENGTH = 4096


@dataclass(frozen=True, slots=True, init=False)
class Request:
    """One completion to generate. The constructor makes every check that needs no model."""

    input: Prompt | Chat
    max_tokens: int | None
    sampling: Sampling
    stop: tuple[str, ...]
    conversation: str | None
    """With a name, even a short text goes to an engine's store, and is looked for there."""
    max_input_tokens: int | None
    """A prompt with more tokens than this loses its start, but keeps its BOS token."""
    adapters: Adapters | None
    """What an engine applies in place of its own adapters."""
    cache_salt: str | None
    """An engine shares a cache only between requests that have the same."""

    def __init__(
        self,
        input: Prompt | Chat,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        conversation: str | None = None,
        max_input_tokens: int | None = None,
        adapters: Adapters | None = None,
        cache_salt: str | None = None,
    ) -> None:
        if max_tokens is not None:
            max_tokens = integer("max_tokens", max_tokens, 0, 2**63)
        if conversation is not None:
            instance("conversation", conversation, str)
        if cache_salt is not None:
            instance("cache_salt", cache_salt, str)
        if max_input_tokens is not None:
            max_input_tokens = integer("max_input_tokens", max_input_tokens, 1)
            if isinstance(input, Chat):
                raise ValueError("max_input_tokens would cut into a message; use drop_oldest")
        sampling = GREEDY if sampling is None else instance("sampling", sampling, Sampling)
        set_field = partial(object.__setattr__, self)  # a frozen class refuses plain assignment
        set_field("input", input)
        set_field("max_tokens", max_tokens)
        set_field("sampling", sampling)
        set_field("stop", _stop_strings(stop))
        set_field("conversation", conversation)
        set_field("max_input_tokens", max_input_tokens)
        set_field("adapters", adapters)
        set_field("cache_salt", cache_salt)

    def is_choice_of(self, other: "Request") -> bool:
        """Whether both have the very same input, and `prepare` would make the same of it."""
        ours, theirs = self.sampling, other.sampling
        return (
            self.input is other.input
            and (self.max_tokens, self.max_input_tokens)
            == (other.max_tokens, other.max_input_tokens)
            and (ours.grammar, ours.json_schema) == (theirs.grammar, theirs.json_schema)
        )


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """A request with the tokens that the model is to continue."""

    request: Request
    prompt: tuple[int, ...]
    chat: "PreparedChat | None" = None
    """For a chat: the grammar of its reply, and how to read the reply."""
    encoder_input: tuple[int, ...] = ()
    """For a model such as T5: the encoder's input. `prompt` is then the decoder's first token."""

    @property
    def lark(self) -> "Lark | None":
        """The grammar that a chat's tools or response format put on its reply."""
        return self.chat.lark if self.chat else None


def chat_of(method: Callable[..., object], messages: Messages, options: ChatOptions) -> Chat:
    """The chat that `method` was called with. A keyword that it does not take is explained."""
    if unknown := [name for name in options if name not in ChatOptions.__annotations__]:
        # OpenAI's clients take `temperature` beside the messages, so people write it there.
        if (name := unknown[0]) in (field.name for field in fields(Sampling)):
            raise TypeError(f"chat has no parameter {name!r}; pass sampling=Sampling({name}=...)")
        own = inspect.getfullargspec(method).kwonlyargs
        known_names("chat", unknown, [*own, *ChatOptions.__annotations__])
    return Chat(messages, **options)


def prepare(request: Request, model: Model, max_length: int) -> PreparedRequest:
    """Tokenize the request. Its prompt must leave room for an answer in `max_length` tokens."""
    if isinstance(request.input, Chat):
        from pyllama.chat.format import prepare as prepare_chat  # Jinja is slow to import

        own = request.sampling.grammar or str(request.sampling.json_schema or "")
        chat = prepare_chat(model, request.input, max_length, request.max_tokens, own)
        return PreparedRequest(request, tuple(chat.prompt), chat)

    if request.max_input_tokens is None:
        try:
            tokens = model.prompt_tokens(request.input, limit=max_length)
        except ContextFullError as error:  # the tokenizer cannot know which arguments would help
            raise _prompt_too_long(error.problem) from None
    else:
        tokens = _last_tokens(model, request.input, request.max_input_tokens)
    if not tokens:
        raise ValueError("the prompt is empty, so there is nothing to continue")
    if len(tokens) >= max_length:
        raise _prompt_too_long(
            f"the prompt has {len(tokens)} tokens, and it and its answer must fit in {max_length}"
        )
    return PreparedRequest(request, tuple(tokens))


def _prompt_too_long(problem: str) -> ContextFullError:
    return ContextFullError(problem, ["shorten it"], ["max_input_tokens", "n_ctx"])


def _last_tokens(model: Model, prompt: Prompt, count: int) -> list[int]:
    """At most `count` tokens: the prompt's BOS, if any, and its end. No picture is cut in two."""
    tokens, bos = model.prompt_tokens(prompt), model.prompt_tokens("")
    start = len(bos) if tokens[:1] == bos else 0
    _, stop = chunk_around(tokens, max(len(tokens) - count + start, 0))
    del tokens[start:stop]
    return tokens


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
