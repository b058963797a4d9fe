r"""Writing a chat's prompt, and finding how the reply to that prompt has to be read.

This is where `render/` and `parse/` meet, because each needs something from the other:

- The prompt depends on the reply's `Syntax`. DeepSeek V3.1's template writes calls but lists no
  tools, so the prompt gets a list of the tools, with an example call in the derived syntax.
- The reading depends on the prompt. Qwen3.5's ends with "<think>\n", so the reply starts inside its
  reasoning. With enable_thinking=False it ends with "<think>\n\n</think>\n\n", and the reply has no
  reasoning at all.
"""

import contextlib
import functools
import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyllama.chat.options import Chat, Messages
from pyllama.chat.parse.derive import derive
from pyllama.chat.parse.parser import Section
from pyllama.chat.parse.syntax import Syntax, without_space
from pyllama.chat.render.adapt import name_label
from pyllama.chat.render.messages import Tool, assistant_names, normalize_messages, normalize_tools
from pyllama.chat.render.pictures import Pictures
from pyllama.chat.render.template import ChatTemplate
from pyllama.chat.render.truncation import find_cut, kept_messages
from pyllama.core.model.markers import Parts
from pyllama.core.model.model import Model, native_model
from pyllama.core.model.tokenizer import Tokenizer
from pyllama.errors import ContextFullError

# How much of a prompt's end is looked at, to see whether it opens or closes the reasoning.
_TAIL_PARTS, _TAIL_CHARACTERS = 16, 1000
_LONGEST_CACHED_VARIABLES = 1 << 16
_MOST_LABELS, _LONGEST_LABEL = 32, 80


class ReplyFormat(NamedTuple):
    """How to read the reply to one prompt."""

    syntax: Syntax
    start: Section
    """The section in which the prompt leaves off."""


class Prompt(NamedTuple):
    tokens: list[int]
    reply: ReplyFormat
    dropped_messages: int = 0


@dataclass(frozen=True)
class PromptWriter:
    """Writes the prompt of one chat. The caller keeps `model` open meanwhile."""

    model: Model
    template: ChatTemplate
    chat: Chat
    tools: list[Tool]
    """Those of the chat's tools that the prompt shows."""
    add_generation_prompt: bool = True

    def write(self, n_ctx: int | None, max_tokens: int | None) -> Prompt:
        """The prompt, or a `ContextFullError` if it leaves no room for an answer in `n_ctx`."""
        pictures = Pictures(native_model(self.model))
        messages = pictures.take_out(self.chat.messages)
        if self.chat.drop_oldest and n_ctx is not None:
            prompt = self._write_latest(messages, pictures, n_ctx, max_tokens)
            subject, arguments = "the chat's last turn, with any system message and tools,", []
        else:
            prompt = self._write_all(messages, pictures, n_ctx)
            subject, arguments = "the chat", ["drop_oldest"]
        if not prompt.tokens:
            raise ValueError("the chat template makes an empty prompt of these messages")
        if n_ctx is not None and (length := len(prompt.tokens)) >= n_ctx:
            problem = f"{subject} has {length} tokens, and it and its answer must fit in {n_ctx}"
            raise ContextFullError(problem, ["shorten it"], [*arguments, "n_ctx"])
        return prompt

    def reply_format(self) -> ReplyFormat:
        """How to read the reply, without the work of tokenizing the prompt and its pictures."""
        return self._render(Pictures(native_model(self.model)).take_out(self.chat.messages))[1]

    def text(self) -> str:
        """The prompt with its markers spelled out, and with llama.cpp's marker for each picture."""
        native = native_model(self.model)
        pictures = Pictures(native)
        parts, _ = self._render(pictures.take_out(self.chat.messages))
        if parts[:1] == native.tokenizer.start:  # whoever tokenizes the text adds BOS again
            del parts[:1]
        spelling = native.vocabulary.spelling
        text = "".join(each if isinstance(each, str) else spelling(each).decode() for each in parts)
        return "".join(p if isinstance(p, str) else "<__media__>" for p in pictures.split(text))

    def markup_tokens(self, markup: str) -> list[int]:
        """The tokens of some of the template's own markup, to follow text that the model wrote."""
        tokenizer, tokens = native_model(self.model).tokenizer, []
        for part in self.template.markers.split(markup, str):
            tokens += [part] if isinstance(part, int) else tokenizer.encode_continuation(part)
        return tokens

    def _write_latest(
        self, given: Messages, pictures: Pictures, n_ctx: int, max_tokens: int | None
    ) -> Prompt:
        """The prompt for as many of the latest turns as fit."""
        messages, tools = normalize_messages(given), normalize_tools(self.chat.tools)

        @functools.cache  # the cut that is chosen has usually been tried already
        def write(cut: int) -> Prompt:
            kept = kept_messages(messages, cut)
            prompt = self._write_all(kept, pictures, n_ctx)
            return prompt._replace(dropped_messages=len(messages) - len(kept))

        def length(cut: int) -> int:
            return len(write(cut).tokens)

        return write(find_cut(self.model, messages, tools, pictures, n_ctx, max_tokens, length))

    def _write_all(self, messages: Messages, pictures: Pictures, n_ctx: int | None) -> Prompt:
        parts, reply = self._render(messages)
        return Prompt(_tokenize(native_model(self.model).tokenizer, parts, pictures, n_ctx), reply)

    def _render(self, messages: Messages) -> tuple[Parts, ReplyFormat]:
        continues, variables = self.chat.continue_final_message, self._variables()
        render = functools.partial(
            self.template.render,
            messages,
            self.tools,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=continues,
            variables=variables,
        )
        # This comes first so that bad input is refused for what it is, and not as a failed sample.
        parts = render()

        as_json = json.dumps(variables, default=dict)
        # The cache would keep large variables, such as a client's documents, in memory.
        learn = _learn if len(as_json) <= _LONGEST_CACHED_VARIABLES else _learn.__wrapped__
        syntax, tools_as_text = learn(self.template, as_json, bool(self.tools))

        shows_tools = self.template.capabilities.shows_tools
        if tools_as_text and shows_tools:
            parts = render(tools_as_text=True)
        elif syntax.calls and not tools_as_text and not shows_tools:
            parts = render(call_example=syntax.controls.spell(syntax.calls.example()))
        if "assistant" not in self.template.capabilities.named_roles:
            syntax = _with_labels(syntax, assistant_names(messages))
        reply = ReplyFormat(syntax, Section.CONTENT) if continues else _after(parts, syntax)
        if reply.start is Section.REASONING and self.chat.skips_reasoning:
            # The template has no switch and has opened the reasoning, so we close it again.
            assert syntax.reasoning
            closed = syntax.reasoning._replace(opener="")
            parts += self.template.markers.split(syntax.controls.spell(closed.closer), str)
            syntax = replace(syntax, at_start=closed.after, reasoning=closed)
            reply = ReplyFormat(syntax, Section.BETWEEN)
        return parts, reply

    def _variables(self) -> dict[str, Any]:
        """Those that stand for the reasoning effort, and the caller's own, which replace them."""
        effort = "none" if self.chat.skips_reasoning else self.chat.reasoning_effort
        for_effort = self.template.effort_variables[effort] if effort else {}
        return {**for_effort, **self.template.checked_variables(self.chat.template_variables)}


class _Learned(NamedTuple):
    syntax: Syntax
    tools_as_text: bool
    """The template has no calls that can be read back, so tools and calls are written as text."""


@functools.lru_cache(maxsize=64)
def _learn(template: ChatTemplate, variables_json: str, with_tools: bool) -> _Learned:
    """Derive the syntax, with the template's own calls if that works, and else with pyllama's."""
    variables, capabilities = json.loads(variables_json), template.capabilities
    if with_tools and (capabilities.writes_calls or capabilities.shows_tools):
        with contextlib.suppress(ValueError):
            return _Learned(derive(template, variables, with_tools, tools_as_text=False), False)
    try:
        return _Learned(derive(template, variables, with_tools, tools_as_text=True), with_tools)
    except ValueError as error:
        raise ValueError(f"pyllama cannot learn a reply's form from a sample: {error}") from error


def _with_labels(syntax: Syntax, names: list[object]) -> Syntax:
    """Read a name before the content as markup, where past replies were shown with their names.

    A model that has seen "Pilot: At six." begins its next answer with "Pilot: " too.
    """
    latest = list(dict.fromkeys(map(name_label, reversed(names))))[:_MOST_LABELS]
    labels = [label for label in latest if len(label) <= _LONGEST_LABEL]
    labelled = [prefix + label for prefix in {"", *syntax.content_prefixes} for label in labels]
    return replace(syntax, content_prefixes=(*syntax.content_prefixes, *labelled))


def _after(prompt: Parts, syntax: Syntax) -> ReplyFormat:
    """The format of a new reply after this prompt, which may have opened or closed reasoning."""
    if reasoning := syntax.reasoning:
        tail = without_space(syntax.controls.join(prompt[-_TAIL_PARTS:])[-_TAIL_CHARACTERS:])
        if tail.endswith(without_space(reasoning.opener_in_prompt)):
            return ReplyFormat(syntax, Section.REASONING)
        # A closed block switches reasoning off, unless its closer is what ends any turn.
        if tail.endswith(reasoning.closer) and reasoning.closer not in syntax.content_end:
            syntax = replace(syntax, reasoning=reasoning._replace(opener=""))
    return ReplyFormat(syntax, Section.BETWEEN)


def _tokenize(
    tokenizer: Tokenizer, parts: Parts, pictures: Pictures, n_ctx: int | None
) -> list[int]:
    """The tokens of a rendered prompt, with BOS once if the model wants it.

    Text that is far too long for `n_ctx` is not tokenized, and no picture past it is decoded.
    """
    size = sum(len(part) for part in parts if isinstance(part, str))
    if n_ctx is not None and size > tokenizer.longest_text(n_ctx):
        problem = f"the chat has {size} characters, which cannot fit in {n_ctx} tokens"
        raise ContextFullError(problem, ["shorten it"], ["n_ctx"])
    tokens: list[int] = []
    follows_text = False
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
            follows_text = False
            continue
        for piece in pictures.split(part):
            if isinstance(piece, str):
                tokens += tokenizer.encode_part(piece, follows_text)
            else:
                tokenizer.check_fits(len(tokens), n_ctx)
                tokens += pictures.tokens(piece)
            follows_text = isinstance(piece, str)
    return tokens if tokens[:1] == tokenizer.start else tokenizer.start + tokens
