"""The ways into this package: `prepare` for a request, and `ChatFormat` to read any tokens."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from pyllama._support.checks import Tokens, instance, token_array
from pyllama._support.prefix import common_prefix
from pyllama.chat.answer import AnswerFormat, answer_format
from pyllama.chat.grammar import ReplyGrammar
from pyllama.chat.options import EFFORTS, Chat, Messages, Tools
from pyllama.chat.parse.parser import ReplyParser, Section
from pyllama.chat.parse.syntax import Syntax
from pyllama.chat.prompt import PromptWriter, ReplyFormat
from pyllama.chat.render.messages import SYSTEM_ROLES, Tool, normalize_tools
from pyllama.chat.render.template import ChatTemplate
from pyllama.chat.tools import ToolParameters, callable_tools, parameters_of
from pyllama.constraints.lark import Lark
from pyllama.core.media.chunks import chunk_around
from pyllama.core.model.model import Model, native_model

_ANY_CHAT = ({"role": "user", "content": "Hello"},)


@dataclass(frozen=True)
class PreparedChat:
    """All that is needed to generate a chat's reply, and to read it."""

    prompt: list[int]
    lark: Lark | None
    """The grammar that the reply is held to. None if the reply is free text."""
    answer: AnswerFormat | None
    """What `response_format` asks of the content."""
    schemas: Mapping[str, ToolParameters]
    """For each tool that may be called, what its arguments must fit."""
    dropped_messages: int
    reasoning_budget: int | None
    reasoning_closer: list[int]
    """The tokens that end the reasoning for the model. Empty if it cannot reason."""
    _syntax: Syntax
    _start: Section

    def parser(self) -> ReplyParser:
        """A new parser, for one reply."""
        return ReplyParser(self._syntax, self.schemas, self._start)


def prepare(
    model: Model,
    chat: Chat,
    n_ctx: int | None = None,
    max_tokens: int | None = None,
    own_constraint: str | None = None,
) -> PreparedChat:
    """Do all the slow work of a chat request, and raise whatever error it has to raise.

    The prompt must leave room for an answer in `n_ctx`. `max_tokens` says how much room
    `drop_oldest` should make. `own_constraint` is the text of a grammar or a schema that the
    caller's sampling puts on the whole reply.
    """
    tools = normalize_tools(chat.tools)
    chosen, must_call, names_one_tool = callable_tools(tools, chat.tool_choice)
    answer = answer_format(chat.response_format)
    if chat.continue_final_message and (must_call or answer):
        raise ValueError(
            "continue_final_message goes on with text that is already written, so it cannot be "
            "held to a response_format or a required tool; leave one out"
        )

    with model.share() as model:
        writer = _writer(model, chat, tools, may_call=bool(chosen))
        prompt = writer.write(n_ctx, max_tokens)
        if own_constraint and _ends_inside_reasoning(prompt.reply, own_constraint):
            chat = replace(chat, reasoning_effort="none")
            prompt = replace(writer, chat=chat).write(n_ctx, max_tokens)
        syntax, start = prompt.reply
        budget, closer = 0 if chat.skips_reasoning else chat.reasoning_budget, []
        if syntax.reasoning:
            closer = writer.markup_tokens(syntax.end_of_reasoning(may_call=bool(chosen)))
    schemas = parameters_of(chosen)  # only now, since this is wasted on a chat that does not fit
    if not schemas:
        syntax = replace(syntax, calls=None)

    lark = None
    if schemas or answer:
        parallel_calls = chat.parallel_tool_calls and not names_one_tool
        grammar = ReplyGrammar(syntax, start, schemas, parallel_calls)
        if must_call:
            lark = grammar.answer_or_calls(None)
        else:
            lark = grammar.answer_or_calls(answer.schema) if answer else grammar.text_or_calls()
    return PreparedChat(
        prompt.tokens, lark, answer, schemas, prompt.dropped_messages, budget, closer, syntax, start
    )


def start_of_next_prompt(
    model: Model, chat: Chat, n_ctx: int | None, max_tokens: int | None
) -> list[int]:
    """The tokens that the prompt will start with, whatever the user says after these messages."""
    prompts = []
    with model.share() as model:
        for text in ("Yes", "1"):
            messages = [*chat.messages, {"role": "user", "content": text}]
            writer = _writer_for(model, replace(chat, messages=messages))
            prompts.append(writer.write(n_ctx, max_tokens).tokens)
    # The last token that they share might yet merge with the user's text.
    length = max(common_prefix(*prompts) - 1, 0)
    return prompts[0][: chunk_around(prompts[0], length)[0]]


def shared_start(model: Model, chat: Chat, prompt: list[int]) -> int:
    """How much of a new chat's prompt other new chats will share: its instructions and its tools.

    It is 0 for a later turn, and for a template that refuses the chats that are tried.
    """
    fields = (each if isinstance(each, Mapping) else each.model_dump() for each in chat.messages)
    roles = [each["role"] for each in fields]
    if "assistant" in roles:
        return 0
    instructions = [*chat.messages][: len([*takewhile(SYSTEM_ROLES.__contains__, roles)])]
    try:
        start = start_of_next_prompt(model, replace(chat, messages=instructions), None, None)
    except ValueError:
        return 0
    return common_prefix(start, prompt)


def prompt_length(model: Model, chat: Chat) -> int:
    """The tokens in the prompt that `prepare` would write, if there were no limit."""
    with model.share() as model:
        return len(_writer_for(model, chat).write(n_ctx=None, max_tokens=None).tokens)


def prompt_text(model: Model, chat: Chat, add_generation_prompt: bool) -> str:
    """The prompt that `prepare` would write, as text."""
    with model.share() as model:
        return replace(_writer_for(model, chat), add_generation_prompt=add_generation_prompt).text()


def variables_read(model: Model, with_tools: bool) -> frozenset[str]:
    """The variables that the model's template reads."""
    with model.share() as model:
        return ChatTemplate.of(native_model(model), None, with_tools).compiled.variables


def _ends_inside_reasoning(reply: ReplyFormat, constraint: str) -> bool:
    """Whether the prompt opens reasoning that the constraint never closes, by name or by token id.

    The constrained answer would then all be read as reasoning.
    """
    syntax, start = reply
    if start is not Section.REASONING or not syntax.reasoning:
        return False
    return (
        syntax.controls.spell(syntax.reasoning.closer) not in constraint and "<[" not in constraint
    )


def _writer_for(model: Model, chat: Chat) -> PromptWriter:
    tools = normalize_tools(chat.tools)
    return _writer(model, chat, tools, bool(callable_tools(tools, chat.tool_choice).tools))


def _writer(model: Model, chat: Chat, tools: list[Tool], may_call: bool) -> PromptWriter:
    native, source = native_model(model), chat.template
    if tools and not may_call and not ChatTemplate.of(native, source, True).handles_tools:
        tools = []  # pyllama's instructions would say to call one
    return PromptWriter(model, ChatTemplate.of(native, source, bool(tools)), chat, tools)


def prompt_alone(
    model: Model, chat: Chat, source: str | None, add_generation_prompt: bool
) -> list[int]:
    """The prompt that `prepare` would write, with no grammar. `source` is another template."""
    tools, variables = normalize_tools(chat.tools), dict(chat.template_variables or {})
    if variables.get("reasoning_effort") in EFFORTS:  # `chat_prompt` takes both as keywords
        effort = variables.pop("reasoning_effort")
        chat = replace(chat, reasoning_effort=effort, template_variables=variables)
    with model.share() as model:
        template = ChatTemplate.of(native_model(model), source, bool(tools))
        writer = PromptWriter(model, template, chat, tools, add_generation_prompt)
        return writer.write(n_ctx=None, max_tokens=None).tokens


class ChatFormat:
    """How a model's chat template, or the one given, writes and reads a reply."""

    def __init__(self, model: Model, template: str | None = None) -> None:
        self._model = instance("model", model, Model).share()
        self._source = template
        self._template(with_tools=False)  # a missing or malformed template is refused at once

    def parse(
        self,
        tokens: Tokens,
        messages: Messages = _ANY_CHAT,
        tools: Tools | None = None,
        *,
        template_variables: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The assistant's message in `tokens`, generated for these messages and tools."""
        offered = normalize_tools(tools) if tools else []
        chat = Chat(messages, template_variables=template_variables)
        writer = PromptWriter(self._model, self._template(bool(offered)), chat, offered)
        syntax, start = writer.reply_format()
        parser = ReplyParser(syntax, parameters_of(offered), start)
        pieces, decoder = self._model.pieces, codecs.getincrementaldecoder("utf-8")("replace")
        for token in self._model.prompt_tokens(token_array(tokens)):
            parser.push(decoder.decode(pieces[token]) if pieces[token] else token)
        parser.push(decoder.decode(b"", final=True))
        parser.finish()
        return parser.message()

    def _template(self, with_tools: bool) -> ChatTemplate:
        return ChatTemplate.of(native_model(self._model), self._source, with_tools)
