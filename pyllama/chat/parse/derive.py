r"""Learning a template's `Syntax`, by having it write sample replies.

The samples are made of nonsense words that no template contains. So whatever stands between those
words is the template's own. Qwen3's template writes this after the user's message:

    no reply yet       <|im_end|>\n<|im_start|>assistant\n

A model's reply begins where that prompt ends, so the prompt is cut from the front of each sample:

    content            <think>\n\n</think>\n\nZcontentz<|im_end|>\n
    reasoning too      <think>\nZreasonz\n</think>\n\nZcontentz<|im_end|>\n
    a call             <think>\n\n</think>\n\n<tool_call>\n{"name": "zfunctionz",
                       "arguments": {"zkeyaz": "Zstringz"}}\n</tool_call><|im_end|>\n

From these samples:

1. What follows Zcontentz is `content_end`.
2. What precedes Zreasonz opens the reasoning, and the first tag after it closes the reasoning
   (`_find_reasoning`). The empty block in the other samples is then known, and is dropped.
3. What precedes zfunctionz is a call's prefix. Its <tool_call> is in no sample without a call, so
   that is the trigger (`_find_trigger`).
4. The arguments are there as JSON, which gives the header before them and the closer after them. A
   sample with two calls shows where the closer stops and the separator starts (`_find_calls`).
   Arguments that are not JSON need more samples (`_find_key_values`).

Last, a few rules add what real models write though their templates do not (`_with_variants`).

To change a rule, start from tests/chat/test_syntax.py, which spells out the result for Qwen3 and
for Gemma 4. A rule applies to every family, so then run test_round_trip.py (what a template writes
must parse back) and test_constrained.py (the grammar must allow it). Both go through every template
in llama.cpp's source.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from pyllama.chat.parse.syntax import (
    CDATA_OPENER,
    CONTROL,
    ID,
    INDEX,
    KEY,
    NAME,
    PLACEHOLDER,
    CallSyntax,
    ControlTokens,
    KeyValueSyntax,
    Prefixes,
    ReasoningSyntax,
    Syntax,
    ValueSuffixes,
    atoms,
    common_start,
    tags,
    without_space,
)
from pyllama.chat.render.escaping import secret_number
from pyllama.chat.render.template import ChatTemplate

_USER, _CONTENT, _REASONING, _STRING = "Zuserz", "Zcontentz", "Zreasonz", "Zstringz"
_FUNCTION, _FIRST_KEY, _SECOND_KEY = "zfunctionz", "zkeyaz", "zkeybz"
_CALL_IDS = "zcallidz1", "zcallidz2"
_INTEGER = 7717
_VALUE_OF_TYPE: dict[str, object] = {
    "string": _STRING,
    "integer": _INTEGER,
    "number": 77.25,
    "boolean": True,
    "null": None,
    "array": [_INTEGER],
    "object": {"z": _INTEGER},
}
# One of those values as JSON or Python writes it, or a bracket. A word before a quotation mark is
# no value, but an attribute, as in DeepSeek's string="true".
_VALUE_OR_BRACKET = re.compile(
    rf"""{_STRING}|{_INTEGER}|77\.25|\b([Tt]rue|[Nn]one|null)(?!")|[\[{{]"""
)
_TAG_UP_TO_NAME = re.compile(r"\s*<\w+=")  # as in <function=NAME>
_THINKING_SWITCHES: list[dict[str, Any]] = [{"enable_thinking": True}, {"thinking": True}]

ANY_TEXT = secret_number()
"""As a variable's value, this stands for any text."""


class DependsOnText(Exception):
    """The template writes a variable that is `ANY_TEXT` into a reply, or just before one."""


class _Samples:
    """Has a template write sample replies. Each text starts right after the user's words."""

    def __init__(
        self,
        template: ChatTemplate,
        controls: ControlTokens,
        variables: Mapping[str, Any],
        **options: Any,
    ) -> None:
        self._template, self._controls = template, controls
        self._options = {"variables": variables, **options}
        self._rendered: dict[str, str] = {}  # several rules ask for the same sample
        self.prompt = self._render([])

    def _render(self, replies: list[dict[str, Any]]) -> str:
        if (key := repr(replies)) not in self._rendered:
            messages = [{"role": "user", "content": _USER}, *replies]
            render = self._template.render
            parts = render(messages, add_generation_prompt=not replies, **self._options)
            self._rendered[key] = self._controls.add_and_join(parts).rpartition(_USER)[2]
        if ANY_TEXT in self._rendered[key]:
            raise DependsOnText
        return self._rendered[key]

    def reply(self, content: str = "", reasoning: str = "", calls: Sequence[object] = ()) -> str:
        """A reply, with placeholders for its calls' names, ids and numbers.

        `calls` holds the arguments of each call.
        """
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": _FUNCTION, "arguments": each}}
                for id_, each in zip(_CALL_IDS, calls, strict=False)
            ]
        text = self._render([message]).replace(_FUNCTION, NAME)
        text = re.sub("|".join(_CALL_IDS), ID, text)
        return "".join(INDEX if atom in ("0", "1", "2") else atom for atom in atoms(text))

    def calls(self, *arguments: object) -> str:
        """A reply that has only calls, from the first call's header on."""
        text = self.reply(calls=arguments)
        return text.removeprefix(_before_header(text))

    def after_prompt(self, text: str) -> str:
        """The text without the start that it shares with the prompt, which no model writes."""
        return text.removeprefix(common_start(self.prompt, text))


def derive(
    template: ChatTemplate, variables: Mapping[str, Any], with_tools: bool, tools_as_text: bool
) -> Syntax:
    """The syntax of the template's replies, or a `ValueError` if the samples do not show it.

    Calls are learned only `with_tools`. With `tools_as_text` they are the calls that
    `render/tools_as_text.py` writes into a message, in place of the template's own.
    """
    controls = ControlTokens(template.vocabulary)
    options: dict[str, Any] = {}
    if with_tools and (tools_as_text or template.capabilities.shows_tools):
        options = {"tools": _sample_tools(), "tools_as_text": tools_as_text}
    samples = _Samples(template, controls, variables, **options)
    before_content, _, content_end = samples.reply(_CONTENT).partition(_CONTENT)
    before_call = _before_header(samples.reply(calls=[{}])) if with_tools else ""
    at_start = Prefixes(samples.after_prompt(before_content), samples.after_prompt(before_call))

    # Some templates write reasoning only when a variable switches it on.
    reasoning = None
    for switch in [{}, *_THINKING_SWITCHES]:
        with contextlib.suppress(ValueError):  # the template does not read that variable
            switched = {**variables, **switch}
            thinking = _Samples(template, controls, switched, **options) if switch else samples
            if reasoning := _find_reasoning(thinking, samples, with_tools, at_start):
                break
    if not reasoning and template.mentioned_reasoning_tags:
        # The template never writes reasoning, but it strips it from past replies by its tag.
        opener, closer = map(controls.from_spelling, template.mentioned_reasoning_tags)
        reasoning = ReasoningSyntax(opener, opener, closer, at_start)
    if reasoning:
        at_start = _without_empty_block(reasoning, at_start)
        reasoning = reasoning._replace(after=_without_empty_block(reasoning, reasoning.after))

    prefixes = [at_start, reasoning.after] if reasoning else [at_start]
    content_prefixes = [each.content for each in prefixes]
    without_calls = samples.reply(_CONTENT) + samples.reply(_CONTENT, _REASONING) + samples.prompt
    without_calls += reasoning.opener + reasoning.closer if reasoning else ""
    calls = None
    if with_tools:
        parallel = tools_as_text or template.capabilities.parallel_calls
        calls = _with_variants(_find_calls(samples, prefixes, without_calls, parallel), controls)
        if at_start.content.strip():
            content_prefixes += _content_prefixes_beside_calls(samples, reasoning)
    syntax = Syntax(controls, at_start, reasoning, tuple(content_prefixes), content_end, calls)
    is_harmony = "<|channel|>final" in controls.spell(at_start.content)
    return _with_harmony_variants(syntax) if is_harmony else syntax


def _sample_tools() -> list[dict[str, Any]]:
    properties = {key: {"type": "string", "description": "z"} for key in (_FIRST_KEY, _SECOND_KEY)}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": _FUNCTION, "description": "z", "parameters": parameters}
    return [{"type": "function", "function": function}]


def _before_header(text: str) -> str:
    """The text up to the first call's header, which starts at the first placeholder."""
    if NAME not in text:
        raise ValueError("the template does not write a call's name")
    return PLACEHOLDER.split(text, maxsplit=1)[0]


def _find_reasoning(
    thinking: _Samples, samples: _Samples, with_tools: bool, at_start: Prefixes
) -> ReasoningSyntax | None:
    """The markers around reasoning, or None if the template writes none.

    `samples` has the caller's variables, and `thinking` may have reasoning switched on as well.
    """
    # Some templates keep reasoning only beside content, and some only beside a call.
    beside_content = thinking.reply(_CONTENT, _REASONING)
    is_shown = _REASONING in beside_content
    beside_call = thinking.reply("", _REASONING, [{}]) if with_tools or not is_shown else ""
    after_beside_content = beside_content.partition(_REASONING)[2]
    gap_to_content = after_beside_content.partition(_CONTENT)[0]
    gap_to_call = PLACEHOLDER.split(beside_call.partition(_REASONING)[2])[0]
    if not (tags_after := tags(gap_to_content or gap_to_call)):
        return None
    closer = tags_after[0][0]
    after = Prefixes(
        gap_to_content.partition(closer)[2] if closer in gap_to_content else at_start.content,
        gap_to_call.partition(closer)[2] if closer in gap_to_call else at_start.call,
    )

    before = (beside_content if after_beside_content else beside_call).partition(_REASONING)[0]
    opener_in_prompt = _find_opener_in_prompt(thinking, before)
    if not opener_in_prompt.strip():
        return None
    opener = samples.after_prompt(before)
    if not opener.strip() and samples.prompt.rstrip().endswith(closer):
        # The prompt holds the opener only because it ends with a whole, empty block. That does not
        # open the reasoning for the model, as an empty `opener` would say.
        opener = opener_in_prompt
    return ReasoningSyntax(opener, opener_in_prompt.strip(), closer, after)


def _find_opener_in_prompt(thinking: _Samples, before_reasoning: str) -> str:
    """How a prompt ends if it has opened the reasoning.

    That is the end of `before_reasoning`, from its last tag on. But gpt-oss writes its last tag,
    <|message|>, before content too. So more tags are taken until the text cannot also introduce
    content, which gives <|channel|>analysis<|message|>.
    """
    before_content = thinking.reply(_CONTENT).partition(_CONTENT)[0].rstrip()
    for tag in reversed(tags(before_reasoning)):
        ending = before_reasoning[tag.start() :].rstrip()
        if not before_content.endswith(ending):
            return ending
    # Past replies have no opener at all. If there is one, only the prompt writes it.
    return thinking.prompt.removeprefix(common_start(thinking.prompt, before_reasoning))


def _without_empty_block(reasoning: ReasoningSyntax, prefixes: Prefixes) -> Prefixes:
    """Drop the empty <think></think> that some templates write into a reply with no reasoning."""
    openers = without_space(reasoning.opener), without_space(reasoning.opener_in_prompt)

    def strip(prefix: str) -> str:
        before, closer, rest = prefix.partition(reasoning.closer)
        # The prompt may have written some or all of the opener, so only its end need be here.
        is_empty_block = closer and any(each.endswith(without_space(before)) for each in openers)
        return rest if is_empty_block else prefix

    return Prefixes(strip(prefixes.content), strip(prefixes.call))


def _content_prefixes_beside_calls(
    samples: _Samples, reasoning: ReasoningSyntax | None
) -> list[str]:
    """A template that puts a prefix before content may use another one when a call follows."""
    prefixes = []
    for thought in ("", _REASONING):
        before, has_content, _ = samples.reply(_CONTENT, thought, [{}]).partition(_CONTENT)
        prefix = samples.after_prompt(before)
        prefix = prefix.rpartition(reasoning.closer)[2] if reasoning else prefix
        if has_content and _REASONING not in prefix:
            prefixes.append(prefix)
    return prefixes


def _find_calls(
    samples: _Samples, prefixes: list[Prefixes], without_calls: str, parallel: bool
) -> CallSyntax:
    """The markers around calls. `without_calls` is all that is written in replies with no call."""
    arguments = {_FIRST_KEY: _STRING}
    one_call = samples.calls(arguments)
    json_atoms = atoms(json.dumps(arguments, separators=(",", ":")))
    as_json = re.search(r"\s*".join(map(re.escape, json_atoms)), one_call)
    written_arguments = as_json[0] if as_json else _STRING

    # After the only call's arguments come its closer and the end of the reply. After the first of
    # two calls come its closer and the separator. So what the two have in common is the closer.
    after_arguments = one_call.partition(written_arguments)[2]
    if parallel:
        between = samples.calls(arguments, arguments).split(written_arguments)[1]
        closer = common_start(after_arguments, between)
        separator = _before_header(between.removeprefix(closer))
    else:  # with nothing to compare, take only the last tag for the end of the reply
        found = tags(after_arguments)
        closer, separator = after_arguments[: found[-1].start() if found else None], None
    end = after_arguments.removeprefix(closer)

    if as_json:
        header, key_values = one_call[: as_json.start()], None
    else:
        header = one_call[: one_call.rindex(NAME, 0, one_call.index(_FIRST_KEY)) + 1]
        key_values = _find_key_values(
            lambda arguments: samples.calls(arguments)[len(header) :].removesuffix(end)
        )

    trigger, after_trigger = _find_trigger(prefixes[0], without_calls)
    call_prefixes = [*(each.call for each in prefixes), (trigger or "") + after_trigger]
    after_content = samples.reply(_CONTENT, calls=[{}]).partition(_CONTENT)[2]
    prefix_after_content = _before_header(after_content) if NAME in after_content else None
    if prefix_after_content is not None:
        call_prefixes.append(prefix_after_content)
    return CallSyntax(
        prefixes=tuple(dict.fromkeys(call_prefixes)),
        prefix_after_content=prefix_after_content,
        trigger=trigger,
        after_trigger=after_trigger,
        headers=(header,),
        key_values=key_values,
        closer=closer,
        separator=separator,
        end=end,
    )


def _find_trigger(prefixes: Prefixes, without_calls: str) -> tuple[str | None, str]:
    """The piece of a call's prefix that tells it from content, and the rest of that prefix.

    The best trigger is a tag that only calls have. Failing that, it is the text after the last
    tag, such as Llama 3's `{"name": "`, unless content is introduced by that text too.
    """
    found = tags(prefixes.call)
    for tag in found:
        if tag[0] not in without_calls:
            return tag[0], prefixes.call[tag.end() :]
    text = prefixes.call[found[-1].end() if found else 0 :].strip()
    if not text or text in prefixes.content:
        return None, prefixes.call
    return text, prefixes.call.rpartition(text)[2]


class _AroundValue(NamedTuple):
    before: str
    """From the end of the key."""
    after: str
    """Up to the next key, or to the end of the call."""


def _find_key_values(write: Callable[[dict[str, object]], str]) -> KeyValueSyntax:
    """The markers between arguments. `write` gives what follows the header in a call with these."""

    def around(value: object, is_last: bool = True) -> _AroundValue:
        text = write({_FIRST_KEY: value} if is_last else {_FIRST_KEY: value, _SECOND_KEY: _STRING})
        # The key may be written again after the value, as in <key>value</key>.
        text = text.partition(_FIRST_KEY)[2].partition(_SECOND_KEY)[0].replace(_FIRST_KEY, KEY)
        found = list(_VALUE_OR_BRACKET.finditer(text))
        if not found:
            raise ValueError("the template does not write an argument's value")
        at = next((each for each in found if each[0] not in "[{"), found[0])
        if isinstance(value, list | dict):  # this starts at the last bracket before its number
            brackets = [each for each in found if each.start() < at.start()]
            at = brackets[-1] if brackets else at
        return _AroundValue(text[: at.start()], text[at.end() :])

    def suffixes(value: object) -> ValueSuffixes:
        return ValueSuffixes(around(value, is_last=False).after, around(value).after)

    before_string, before_integer = around(_STRING).before, around(_INTEGER).before
    before_value = dict.fromkeys(_VALUE_OF_TYPE, before_integer)
    if before_string != before_integer:  # the markers tell the type, so each type may have its own
        for kind, value in _VALUE_OF_TYPE.items():
            with contextlib.suppress(ValueError):  # the template does not write such a value
                before_value[kind] = around(value).before
    quote = before_string.removeprefix(before_integer)
    return KeyValueSyntax(
        before_first_key=write({_FIRST_KEY: _STRING}).partition(_FIRST_KEY)[0],
        no_arguments=write({}),
        before_value=before_value,
        after_string=suffixes(_STRING),
        after_other=suffixes(_INTEGER),
        escapes="z\nz" not in write({_FIRST_KEY: "z\nz"}),
        cdata=CDATA_OPENER in write({_FIRST_KEY: "&"}),
        quote="" if quote in (before_string, "'", '"') else quote,
    )


def _with_variants(calls: CallSyntax, controls: ControlTokens) -> CallSyntax:
    """Add the ways in which real models depart from their template."""
    variants, with_python_tag = [], []
    if calls.trigger and calls.is_bare_json:
        # Llama 3 may add the key "type", and may put <|python_tag|> before a call.
        variants = [calls.trigger.replace('"name"', '"type": "function", "name"')]
        python_tag = controls.from_spelling("<|python_tag|>")
        with_python_tag = [python_tag + prefix for prefix in (calls.trigger, *variants)]
    elif _TAG_UP_TO_NAME.fullmatch(calls.after_trigger) and not CONTROL.search(calls.trigger or ""):
        # Qwen3-Coder may leave out <tool_call>, and start at <function=.
        variants = [calls.after_trigger.lstrip()]
    # Mistral may leave out the id, with the tag before it: NAME[ARGS] for NAME[CALL_ID]ID[ARGS].
    header = calls.headers[0]
    without_id = [
        header[: tag.start()] + header[tag.end() + 1 :]
        for tag in tags(header)
        if header.startswith(ID, tag.end())
    ]
    return replace(
        calls,
        prefixes=(*calls.prefixes, *variants, *with_python_tag),
        headers=(*calls.headers, *without_id),
        variant_prefixes=tuple(variants),
    )


def _with_harmony_variants(syntax: Syntax) -> Syntax:
    """Add the variants of gpt-oss, whose format is called Harmony.

    Its template writes a call as ` to=functions.go<|channel|>commentary json<|message|>`. The model
    also puts the channel first, picks another channel, or names the type in another way.
    """
    marker = syntax.controls.from_spelling
    starts = ["", "<|start|>assistant", "<|end|><|start|>assistant"]
    types = ["", " json", " code", " <|constrain|>json", "<|constrain|>json"]
    channels = ["", "<|channel|>commentary", "<|channel|>analysis"]
    content_prefixes = tuple(
        marker(f"{start}<|channel|>{channel}{kind}<|message|>")
        for start, channel, kind in product(starts, ("final", "commentary"), types)
    )
    reasoning = syntax.reasoning and syntax.reasoning._replace(
        reopener=marker("<|start|>assistant<|channel|>analysis<|message|>")
    )
    syntax = replace(syntax, content_prefixes=content_prefixes, reasoning=reasoning)
    if not syntax.calls:
        return syntax
    prefixes = [marker(f"{start}{each} to=functions.") for start, each in product(starts, channels)]
    headers = [marker(f"{NAME}{each}{kind}<|message|>") for each, kind in product(channels, types)]
    calls = replace(
        syntax.calls, prefixes=tuple(prefixes), headers=(*syntax.calls.headers, *headers)
    )
    return replace(syntax, calls=calls)
