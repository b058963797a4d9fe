"""A chat template, which renders any ordinary chat so that only it makes markers."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from pyllama._support.checks import flag, instance
from pyllama._support.no_effect import warn_no_effect
from pyllama.chat.render import omissions, reasoning
from pyllama.chat.render.call_form import CallForm
from pyllama.chat.render.capabilities import Capabilities
from pyllama.chat.render.escaping import Escaper, Reserved, new_mark
from pyllama.chat.render.fields import adapt_fields, with_optional_fields
from pyllama.chat.render.messages import (
    ROLES,
    Message,
    function_of,
    normalize_messages,
    normalize_tools,
    part_text,
    plain,
    read_messages,
    text_of,
)
from pyllama.chat.render.omissions import Omission
from pyllama.chat.render.pictures import Pictures
from pyllama.chat.render.probe import probe, probe_call_form
from pyllama.chat.render.sandbox import Program
from pyllama.chat.render.tools_as_text import (
    with_calls_as_text,
    with_instructions,
    with_results_as_text,
    with_results_labelled,
)
from pyllama.chat.render.turns import arrange
from pyllama.core.model.markers import Markers, Parts
from pyllama.core.model.native import NativeModel
from pyllama.core.model.vocabulary import Vocabulary

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_CANNOT = "the chat template cannot render these messages"


class ChatTemplate:
    """Immutable, and shared by all threads."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source, self.vocabulary = source, vocabulary
        try:
            self.program = Program(source)
        except Exception as error:
            raise ValueError(f"{_CANNOT}: {error}") from error
        self.capabilities = can = probe(self.program)
        self.markers = Markers(vocabulary, source)
        self.reserved = Reserved(self.markers, source)
        self._call_form = CallForm()
        if can.shows_tools and not can.writes_calls:
            self._call_form = probe_call_form(self.program, can, self.markers.tokens)
        self.teaches_calls = can.shows_tools and (can.writes_calls or self._call_form.is_taught)
        """It offers tools to the model with no instructions of ours."""
        known = can.reasoning_tags, reasoning.tags_mentioned_in(source), reasoning.THINK
        self._reasoning_tags = [tags for tags in known if tags]

    @classmethod
    def of(cls, model: NativeModel, source: str | None, with_tools: bool) -> "ChatTemplate":
        """The template with this source, or else the model's own."""
        for_tools = model.metadata.get("tokenizer.chat_template.tool_use") if with_tools else None
        source = source or for_tools or model.metadata.get("tokenizer.chat_template")
        if not source:
            raise ValueError("this model has no chat template; pass one as template=")
        return _cached(instance("template", source, str), model.vocabulary)

    def render(
        self,
        messages: Any,
        tools: Any = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        generic_tools: bool = False,
        call_example: str = "",
        strict: bool = True,
    ) -> Parts:
        """Text, and the markers that the template itself made.

        With `generic_tools`, tools and calls are written as text even if the template could write
        them. `call_example` is a call in the template's own form, for one that lists no tools.

        Unless it is `strict`, it changes as little as it can, and only warns of what is left out.
        """
        continuing = flag("continue_final_message", continue_final_message)
        messages, tools, variables = plain([read_messages(messages), tools, _checked(variables)])
        if continuing and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            needed = "unless the last message is the assistant's and has no tool calls"
            if strict:
                raise ValueError(f"continue_final_message cannot work {needed}")
            warn_no_effect("continue_final_message", needed)
            continuing = False
        _report(omissions.unread_variables(variables, self.program, not strict), strict)
        run = _Run(self, variables, add_generation_prompt and not continuing, continuing)
        messages = self._with_whole_replies_read(run, messages)
        if strict:
            text, left_out = self._adapted(run, messages, tools, generic_tools, call_example)
        else:
            text, left_out = self._changed_least(run, messages, tools, generic_tools)
        _report(itertools.chain(omissions.unread_fields(messages, self.program), left_out), strict)
        return self.markers.split(text, run.escaper.unescape)

    def _with_whole_replies_read(self, run: "_Run", messages: list[Message]) -> list[Message]:
        """Recognise the reasoning in past replies that were sent back with their tags."""
        read, known = [], self._reasoning_tags
        for message in messages:
            is_continued = run.continuing and message is messages[-1]
            if self.capabilities.opens_reasoning and not is_continued:
                message = reasoning.with_opening_tag(message)
            if self.capabilities.reasoning_tags and not is_continued:
                message = reasoning.with_reasoning_apart(message, known)
            else:
                trust = run.escaper.trust
                message = reasoning.with_trusted_tags(message, known, trust, is_continued)
            read.append(message)
        return read

    def _adapted(
        self, run: "_Run", messages: list[Message], tools: Any, generic: bool, example: str
    ) -> tuple[str, list[Omission]]:
        """The template does as much for tools as it can, and the rest is written as text."""
        can, tools, trust = self.capabilities, normalize_tools(tools), run.escaper.trust
        messages = normalize_messages(messages)
        lists_tools = can.shows_tools and not generic
        writes_calls = can.writes_calls and not generic and (lists_tools or example or not tools)
        form = self._call_form if lists_tools else CallForm()

        def as_text(messages: list[Message]) -> list[Message]:
            messages = with_calls_as_text(messages, form, trust)
            if not (lists_tools and can.shows_results):
                return with_results_as_text(messages, trust)
            return with_results_labelled(messages) if can.results_as_user else messages

        if tools and not (lists_tools and self.teaches_calls):
            unlisted = [] if lists_tools else tools
            messages = with_instructions(messages, unlisted, trust(example or form.example()))
        messages = arrange(messages, can, None if writes_calls else as_text)
        if not (tools and lists_tools):
            return run.checked(messages, None, can)
        try:
            return run.checked(messages, tools, can)
        except ValueError:
            return run.checked(messages, with_optional_fields(tools), can)

    def _changed_least(
        self, run: "_Run", messages: list[Message], tools: Any, generic: bool
    ) -> tuple[str, list[Omission]]:
        """Keep the caller's own turns, roles and fields if the template shows all of them."""
        can = self.capabilities
        kept = [_lightly_adapted(message, index, can) for index, message in enumerate(messages)]
        as_given, refusal = None, None
        try:
            as_given = run.checked(kept, tools, can)
        except ValueError as error:
            refusal = error
        if as_given and not as_given[1] and not generic:
            return as_given
        try:
            adapted = self._adapted(run, messages, tools, generic, "")
        except (ValueError, TypeError) as error:
            if as_given:
                return as_given
            raise error from refusal
        if as_given and not generic and not (can.chats and len(adapted[1]) < len(as_given[1])):
            return as_given
        if tools and not can.shows_tools:
            warn_no_effect(
                "tools=", "on this chat template, so they go into the prompt as plain text"
            )
        return adapted


def _report(left_out: Iterable[Omission], strict: bool) -> None:
    for what, advice in left_out:
        if strict:
            raise ValueError(f"the chat template has no place for {what}; {advice}")
        warn_no_effect(what, f"since the chat template has no place for it; {advice}")


_cached = functools.lru_cache(maxsize=16)(ChatTemplate)


def _checked(variables: Any) -> Mapping[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise TypeError('template variables must be a dict like {"enable_thinking": False}')
    for name in _RESERVED:
        if name in variables:
            raise ValueError(f"{name} is no template variable; pass it as an argument")
    return variables


def _lightly_adapted(message: Message, index: int, can: Capabilities) -> Message:
    role, content = message["role"], message["content"]
    if role == "developer" and not can.developer:
        role = "system"
    if isinstance(content, list) and can.chats:
        texts = [part_text(part) for part in content]
        has_parts = any(isinstance(part, dict) and "type" in part for part in content)
        if role in can.reads_parts:  # it has its own way to join several
            joins = len(texts) < 2 and None not in texts and role not in can.needs_parts
        else:
            joins = None not in texts or (has_parts and role != "tool")
        content = text_of(content, index) if joins else content
    return {**message, "role": role, "content": content}


class _Run:
    """The runs of a template for one prompt."""

    def __init__(
        self, template: ChatTemplate, variables: dict[str, Any], prompt: bool, continuing: bool
    ) -> None:
        self._program, self._vocabulary = template.program, template.vocabulary
        self.escaper = Escaper(template.reserved)
        self._variables, self.continuing = variables, continuing
        self._trusted: dict[str, Any] = {"add_generation_prompt": prompt}
        if continuing:
            self._trusted["continue_final_message"] = True
        special = template.vocabulary.special
        for name, token in (("bos_token", special.bos), ("eos_token", special.eos)):
            self._trusted[name] = "" if token is None else self._vocabulary.spelling(token).decode()

    def checked(
        self, messages: list[Message], tools: Any, can: Capabilities
    ) -> tuple[str, list[Omission]]:
        """The escaped text, and what is missing from it."""
        text = self._text(messages, tools, can)
        if can.text_beside_calls == "as reasoning":  # which templates drop by design
            messages = [{**m, "content": ""} if "tool_calls" in m else m for m in messages]
        try:
            return text, omissions.unshown(messages, tools, functools.partial(self._text, can=can))
        except ValueError:  # it wants a certain text
            return text, []

    def _text(self, messages: list[Message], tools: Any, can: Capabilities) -> str:
        mark, messages = new_mark(), plain(messages)
        if self.continuing:
            last = messages[-1]
            last["content"] = text_of(last["content"], len(messages) - 1) + mark
        asides = _take_asides(messages) if can.text_beside_calls == "inserted" else {}
        if tools is None and can.needs_tool_list:
            tools = []
        messages = adapt_fields(messages, can)
        for message in messages:
            # A template may write "<|" + role + "|>", which makes a marker of the role "end".
            if message["role"] not in ROLES and message["role"] not in self._program.words:
                message["role"] += self.escaper.gap
        untrusted = {**self._variables, "messages": messages, "tools": tools}
        try:
            text = self._program.run(self._trusted | self.escaper.escape(untrusted))
        except Exception as error:
            raise ValueError(f"{_CANNOT}: {self.escaper.unescape(str(error))}") from error
        for name_mark, aside in asides.items():
            opening = can.call_opening + name_mark
            text = text.replace(opening, self.escaper.escape(aside) + opening, 1)
            text = text.replace(name_mark, self.escaper.gap)
        if self.continuing:
            text, found, _ = text.partition(mark)
            if not found:
                raise ValueError("the chat template drops the last message, so it cannot continue")
        return text


def _take_asides(messages: list[Message]) -> dict[str, str]:
    """Take out the text beside calls. Its key is a mark, put before the first call's name."""
    asides = {}
    for message in messages:
        function = function_of(message.get("tool_calls", [None])[0])
        if function and message["content"] and isinstance(message["content"], str):
            mark = new_mark()
            asides[mark], message["content"] = message["content"], ""
            function["name"] = mark + function["name"]
    return asides


def encode(
    model: NativeModel, parts: Parts, pictures: Pictures, room: int | None = None
) -> list[int]:
    """The tokens of what was rendered, with BOS once if the model wants it.

    No picture is decoded once there are more than `room` tokens.
    """
    tokens: list[int] = []
    follows_text = False
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
            follows_text = False
            continue
        for piece in pictures.split(part):
            if isinstance(piece, str):
                tokens += model.tokenizer.encode_part(piece, follows_text)
            else:
                model.tokenizer.check_fits(len(tokens), room)
                tokens += pictures.tokens(piece)
            follows_text = isinstance(piece, str)
    start = model.tokenizer.start
    return tokens if tokens[:1] == start else start + tokens
