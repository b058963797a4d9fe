"""One model's chat format, in both directions."""

import codecs
import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyllama._support.checks import Tokens, instance, token_array
from pyllama.chat.answer import AnswerFormat, answer_format
from pyllama.chat.grammar import ReplyGrammar
from pyllama.chat.options import Chat
from pyllama.chat.parse.calls import Tool
from pyllama.chat.parse.derive import derive
from pyllama.chat.parse.markup import squeeze
from pyllama.chat.parse.parser import Part, ReplyParser
from pyllama.chat.parse.syntax import Syntax
from pyllama.chat.render.messages import normalize_tools
from pyllama.chat.render.pictures import Pictures
from pyllama.chat.render.template import ChatTemplate, encode
from pyllama.chat.render.truncation import prepare_latest
from pyllama.constraints.json_schema.arguments import arguments_of, closed
from pyllama.constraints.lark import Lark
from pyllama.core.model.model import Model, native_model
from pyllama.core.model.native import NativeModel
from pyllama.core.model.vocabulary import Vocabulary
from pyllama.errors import ContextFullError, GrammarError

Messages = Sequence[Any]
Tools = Sequence[Any] | None

_PROMPT_TAIL = 16  # parts, in which an open block of reasoning is looked for
_LONGEST_CACHED_VARIABLES = 1 << 16
_ANY_CHAT = ({"role": "user", "content": "Hello"},)


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    lark: Lark | None
    answer: AnswerFormat | None
    schemas: Mapping[str, str]
    """Of the arguments of each tool that may be called."""
    _syntax: Syntax
    _start: Part
    dropped_messages: int = 0

    def parser(self) -> ReplyParser:
        calls, tools = self._syntax.calls, {}
        for name, schema in self.schemas.items():
            tools[name] = Tool(schema, {})
            if calls and calls.key_values:
                with contextlib.suppress(GrammarError):  # its values are then typed by their look
                    tools[name] = Tool(schema, {each.name: each for each in arguments_of(schema)})
        return ReplyParser(self._syntax, tools, self._start)


class ChatFormat:
    """How a model's chat template, or the one given, writes and reads a reply."""

    def __init__(self, model: Model, template: str | None = None) -> None:
        self._model = instance("model", model, Model).share()
        self._template = template
        ChatTemplate.of(native_model(self._model), template, False)

    def parse(
        self,
        tokens: Tokens,
        messages: Messages = _ANY_CHAT,
        tools: Tools = None,
        *,
        template_variables: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The assistant's message in `tokens`, generated for these messages and tools."""
        model = native_model(self._model)
        offered = normalize_tools(tools) if tools else []
        messages = Pictures(model).take_out(messages)
        _, syntax, start = _render(model, self._template, messages, offered, template_variables)
        parser = PreparedChat([], None, None, _schemas(offered), syntax, start).parser()
        texts, decode = (
            model.vocabulary.texts,
            codecs.getincrementaldecoder("utf-8")("replace").decode,
        )
        for token in self._model.prompt_tokens(token_array(tokens)):
            parser.push(decode(texts[token]) if texts[token] else token)
        parser.push(decode(b"", True))
        parser.finish()
        return parser.message()


def prepare(
    model: Model, chat: Chat, n_ctx: int | None = None, max_tokens: int | None = None
) -> PreparedChat:
    """All the slow work of a chat request, and its refusals.

    The prompt must leave room for an answer in `n_ctx`. `max_tokens` says how much room
    `drop_oldest` should make.
    """
    with model.share() as model:
        pictures = Pictures(native_model(model))
        messages = pictures.take_out(chat.messages)
        render = functools.partial(_prepare, model, chat, n_ctx, pictures)
        if chat.drop_oldest and n_ctx is not None:
            prepared, dropped = prepare_latest(
                model, messages, chat.tools, render, n_ctx, max_tokens, pictures
            )
            subject = "the chat's last turn, with any system message and tools,"
        else:
            prepared, dropped, subject = render(messages), 0, "the chat"
    if not prepared.prompt:
        raise ValueError("the chat template makes an empty prompt of these messages")
    if n_ctx is not None and len(prepared.prompt) >= n_ctx:
        raise ContextFullError(
            f"{subject} has {len(prepared.prompt)} tokens, and it and its answer must fit in "
            f"{n_ctx}",
            ["shorten it"],
            ["n_ctx"] if chat.drop_oldest else ["drop_oldest", "n_ctx"],
        )
    return replace(prepared, dropped_messages=dropped)


def _prepare(
    model: Model, chat: Chat, n_ctx: int | None, pictures: Pictures, messages: Messages
) -> PreparedChat:
    tools, tool_choice, template_variables = chat.tools, chat.tool_choice, chat.template_variables
    offered = [] if tools is None else normalize_tools(tools)
    schemas, required = _chosen(_schemas(offered), tool_choice)
    answer, many = answer_format(chat.response_format), chat.parallel_tool_calls
    continues = chat.continue_final_message
    if continues and (required or answer):
        raise ValueError(
            "continue_final_message goes on with text that is already written, so it cannot be "
            "held to a response_format or a required tool; leave one out"
        )
    with model.share() as model:
        native = native_model(model)
        if offered and not schemas and not ChatTemplate.of(native, None, True).teaches_calls:
            offered = []  # the prompt that lists them would tell the model to call one
        parts, syntax, start = _render(
            native, None, messages, offered, template_variables, continues
        )
        size = sum(len(part) for part in parts if isinstance(part, str))
        if n_ctx is not None and size > native.tokenizer.longest_text(n_ctx):
            raise ContextFullError(
                f"the chat has {size} characters, which cannot fit in {n_ctx} tokens",
                ["shorten it"],
                ["n_ctx"],
            )
        prompt = encode(native, parts, pictures, n_ctx)
    if not schemas:
        syntax = replace(syntax, calls=None)
    lark = None
    if schemas or answer:
        is_named = not isinstance(tool_choice, str | None)
        grammar = ReplyGrammar(syntax, start, schemas, many and not is_named)
        schema = answer.schema if answer and not required else None
        lark = grammar.exact(schema, bool(schemas)) if answer or required else grammar.automatic()
    return PreparedChat(prompt, lark, answer, schemas, syntax, start)


def _schemas(tools: list[dict[str, Any]]) -> dict[str, str]:
    functions = [tool["function"] for tool in tools]
    return {each["name"]: closed(json.dumps(each.get("parameters") or {})) for each in functions}


def _chosen(schemas: dict[str, str], tool_choice: object) -> tuple[dict[str, str], bool]:
    """The tools that may be called, and whether one must be."""
    match tool_choice:
        case "auto" | None:
            return schemas, False
        case "none":
            return {}, False
        case "required" if schemas:
            return schemas, True
        case {"function": {"name": str(name)}} if name in schemas:
            return {name: schemas[name]}, True
        case "required" | {"function": {"name": str()}}:
            offered = ", ".join(schemas) or "there are none"
            raise ValueError(
                f"tool_choice={tool_choice!r:.120} needs that among the tools: {offered}"
            )
    raise ValueError(
        'tool_choice must be "auto", "none", "required" or '
        f'{{"type": "function", "function": {{"name": ...}}}}, not {tool_choice!r:.80}'
    )


def _render(
    model: NativeModel,
    source: str | None,
    messages: Messages,
    tools: list[dict[str, Any]],
    variables: Mapping[str, Any] | None,
    continues: bool = False,
) -> tuple[list[str | int], Syntax, Part]:
    template = ChatTemplate.of(model, source, bool(tools))
    render = functools.partial(
        template.render,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        variables=variables,
    )
    parts = render(messages, tools or None)  # first, so that bad input is refused in its own words
    settings = json.dumps(dict(variables or {}), default=dict)
    # The cache would keep large variables, such as a client's documents, in memory.
    learn = _syntax if len(settings) <= _LONGEST_CACHED_VARIABLES else _syntax.__wrapped__
    syntax, generic = learn(template, model.vocabulary, settings, bool(tools))
    if generic and template.capabilities.shows_tools:
        parts = render(messages, tools, generic_tools=True)
    elif syntax.calls and not generic and not template.capabilities.shows_tools:
        parts = render(messages, tools, call_example=syntax.markup.spell(syntax.calls.example()))
    start = Part.CONTENT if continues else Part.BETWEEN
    if syntax.reasoning and not continues:
        reasoning = syntax.reasoning
        tail_text = squeeze(syntax.markup.read(parts[-_PROMPT_TAIL:])[-1000:])
        if tail_text.endswith(squeeze(reasoning.open_prompt)):
            start = Part.REASONING
        elif tail_text.endswith(reasoning.closer) and reasoning.closer not in syntax.content_end:
            syntax = replace(syntax, reasoning=reasoning._replace(opener=""))  # it is switched off
    return parts, syntax, start


@functools.lru_cache(maxsize=64)
def _syntax(
    template: ChatTemplate, vocabulary: Vocabulary, variables: str, with_tools: bool
) -> tuple[Syntax, bool]:
    """And whether tools go through the plain system prompt, for want of calls that can be read."""
    learn = functools.partial(derive, template, vocabulary, json.loads(variables), with_tools)
    can = template.capabilities
    if with_tools and (can.writes_calls or can.shows_tools):
        with contextlib.suppress(ValueError):
            return learn(False), False
    return learn(True), with_tools
