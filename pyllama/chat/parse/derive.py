"""Learning a template's reply syntax, from the gaps between the known parts of its replies."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from pyllama.chat.parse.markup import (
    CONTROL,
    ID,
    INDEX,
    KEY,
    NAME,
    SLOT,
    Markup,
    atoms,
    common_start,
    squeeze,
    tags,
)
from pyllama.chat.parse.syntax import CDATA, Calls, Ends, KeyValues, Leads, Reasoning, Syntax
from pyllama.chat.render.reasoning import tags_mentioned_in
from pyllama.chat.render.template import ChatTemplate
from pyllama.core.model.vocabulary import Vocabulary

_USER, _CONTENT, _REASONING, _STRING = "Zuserz", "Zcontentz", "Zreasonz", "Zstringz"
_FUNCTION, _CALL_IDS, _KEYS = "zfunctionz", ("zcallidz1", "zcallidz2"), ("zkeyaz", "zkeybz")
_VALUES: dict[str, object] = {
    "string": _STRING,
    "integer": 7717,
    "number": 77.25,
    "boolean": True,
    "null": None,
    "array": [7717],
    "object": {"z": 7717},
}
_SPELLED_VALUE = re.compile(rf"""{_STRING}|7717|77\.25|\b([Tt]rue|[Nn]one|null)(?!")|[\[{{]""")
_OPEN_TAG = re.compile(r"\s*<\w+=")
_ESCAPABLE = "z\nz"
_THINKING_SWITCHES: list[dict[str, Any]] = [{"enable_thinking": True}, {"thinking": True}]


class _Probe:
    """Renders one user's message and a reply to it, and gives what follows that message."""

    def __init__(
        self, template: ChatTemplate, markup: Markup, variables: Mapping[str, Any], **options: Any
    ) -> None:
        self._template, self._markup = template, markup
        self._options = {"variables": variables, **options}
        self.prompt = self._render([])

    def _render(self, replies: list[dict[str, Any]]) -> str:
        messages = [{"role": "user", "content": _USER}, *replies]
        parts = self._template.render(messages, add_generation_prompt=not replies, **self._options)
        return self._markup.join(parts).rpartition(_USER)[2]

    def reply(self, content: str = "", reasoning: str = "", *arguments: object) -> str:
        """With a call for each of `arguments`, whose name, id and number become slots."""
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if arguments:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": _FUNCTION, "arguments": each}}
                for id_, each in zip(_CALL_IDS, arguments, strict=False)
            ]
        text = self._render([message]).replace(_FUNCTION, NAME)
        text = re.sub("|".join(_CALL_IDS), ID, text)
        return "".join(INDEX if atom in ("0", "1", "2") else atom for atom in atoms(text))

    def after_prompt(self, text: str) -> str:
        return text[len(common_start(self.prompt, text)) :]


def _probe_tools() -> list[dict[str, Any]]:
    properties = {key: {"type": "string", "description": "z"} for key in _KEYS}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": _FUNCTION, "description": "z", "parameters": parameters}
    return [{"type": "function", "function": function}]


def derive(
    template: ChatTemplate,
    vocabulary: Vocabulary,
    variables: Mapping[str, Any],
    with_tools: bool,
    generic_tools: bool,
) -> Syntax:
    """A `ValueError` if the template's calls are of no form that can be told."""
    markup = Markup(vocabulary)
    options: dict[str, Any] = {}
    if with_tools and (generic_tools or template.capabilities.shows_tools):
        options = {"tools": _probe_tools(), "generic_tools": generic_tools}
    probe = _Probe(template, markup, variables, **options)
    before_content, _, content_end = probe.reply(_CONTENT).partition(_CONTENT)
    before_call = _to_first_slot(probe.reply("", "", {})) if with_tools else ""
    first = Leads(probe.after_prompt(before_content), probe.after_prompt(before_call))

    reasoning = None
    for switch in [{}, *_THINKING_SWITCHES]:
        with contextlib.suppress(ValueError):  # it has no such variable
            thinking = _Probe(template, markup, {**variables, **switch}, **options)
            if reasoning := _reasoning(thinking, probe, with_tools, first):
                break
    if not reasoning and (mentioned := tags_mentioned_in(template.source)):
        # It only strips reasoning from past replies, and so shows no more than the closing tag.
        opener, closer = map(markup.from_spelling, mentioned)
        reasoning = Reasoning(opener, opener, closer, first)
    if reasoning:
        first = Leads(*(_without_empty_block(reasoning, lead) for lead in first))
        then = Leads(*(_without_empty_block(reasoning, lead) for lead in reasoning.then))
        reasoning = reasoning._replace(then=then)

    leads = [first, reasoning.then] if reasoning else [first]
    without_calls = probe.reply(_CONTENT) + probe.reply(_CONTENT, _REASONING) + probe.prompt
    without_calls += reasoning.opener + reasoning.closer if reasoning else ""
    calls = _calls(probe, template, leads, without_calls, generic_tools) if with_tools else None
    calls = calls and _with_variants(calls, markup)
    content_leads = [each.content for each in leads]
    if calls and first.content.strip():  # the text beside a call may have a header of its own
        for text in (probe.reply(_CONTENT, "", {}), probe.reply(_CONTENT, _REASONING, {})):
            lead = probe.after_prompt(text.partition(_CONTENT)[0])
            lead = lead.rpartition(reasoning.closer)[2] if reasoning else lead
            content_leads += [lead] if _CONTENT in text and _REASONING not in lead else []
    syntax = Syntax(markup, first, reasoning, tuple(content_leads), content_end, calls)
    return _with_harmony(syntax) if "<|channel|>final" in markup.spell(first.content) else syntax


def _to_first_slot(text: str) -> str:
    if NAME not in text:
        raise ValueError("the template does not write a call's name")
    return SLOT.split(text, maxsplit=1)[0]


def _without_empty_block(reasoning: Reasoning, lead: str) -> str:
    before, closer, rest = lead.partition(reasoning.closer)
    openers = squeeze(reasoning.opener), squeeze(reasoning.open_prompt)
    return rest if closer and any(each.endswith(squeeze(before)) for each in openers) else lead


def _reasoning(thinking: _Probe, probe: _Probe, with_tools: bool, first: Leads) -> Reasoning | None:
    """Some templates keep reasoning only beside content, and some only beside a call."""
    texts = [thinking.reply(_CONTENT, _REASONING)]
    texts += [thinking.reply("", _REASONING, {})] if with_tools else [""]
    (before, _, to_content), (before_call, _, to_call) = (it.partition(_REASONING) for it in texts)
    gaps = to_content.partition(_CONTENT)[0], SLOT.split(to_call)[0]
    if not (closing := tags(gaps[0] or gaps[1])):
        return None
    before, closer = before if to_content else before_call, closing[0][0]
    then = Leads(
        *(
            gap.partition(closer)[2] if closer in gap else it
            for gap, it in zip(gaps, first, strict=True)
        )
    )
    # The shortest end of the way to the reasoning that is not also the end of the way to content.
    other = thinking.reply(_CONTENT).partition(_CONTENT)[0].rstrip()
    ends = [before[tag.start() :].rstrip() for tag in reversed(tags(before))]
    open_prompt = next((end for end in ends if not other.endswith(end)), None)
    open_prompt = open_prompt or thinking.prompt[len(common_start(thinking.prompt, before)) :]
    opener = probe.after_prompt(before)
    if not opener.strip() and probe.prompt.rstrip().endswith(closer):
        opener = open_prompt
    return Reasoning(opener, open_prompt.strip(), closer, then) if open_prompt.strip() else None


def _calls(
    probe: _Probe, template: ChatTemplate, leads: list[Leads], without_calls: str, generic: bool
) -> Calls:
    def call(*arguments: object) -> str:
        text = probe.reply("", "", *arguments)
        return text[len(_to_first_slot(text)) :]

    arguments = {_KEYS[0]: _STRING}
    one = call(arguments)
    as_json = re.search(
        r"\s*".join(map(re.escape, atoms(json.dumps(arguments, separators=(",", ":"))))), one
    )
    marker = as_json[0] if as_json else _STRING
    closer, separator = one.partition(marker)[2], None
    if generic or template.capabilities.parallel_calls:
        between = call(arguments, arguments).split(marker)[1]
        end, closer = closer, common_start(closer, between)
        separator = _to_first_slot(between[len(closer) :])
        end = end[len(closer) :]
    else:  # all is the call's own, but for the tag that ends the turn
        cut = last[-1].start() if (last := tags(closer)) else len(closer)
        closer, end = closer[:cut], closer[cut:]

    head = (
        one[: as_json.start()] if as_json else one[: one.rindex(NAME, 0, one.index(_KEYS[0])) + 1]
    )
    key_values = None
    if not as_json:
        key_values = _key_values(lambda each: call(each)[len(head) :].removesuffix(end))
    beside = probe.reply(_CONTENT, "", {}).partition(_CONTENT)[2]
    after_content = _to_first_slot(beside) if NAME in beside else None
    commit, from_commit = _commit(leads[0], without_calls)
    every = [*(each.call for each in leads), (commit or "") + from_commit]
    every += [] if after_content is None else [after_content]
    return Calls(
        tuple(dict.fromkeys(every)),
        after_content,
        commit,
        from_commit,
        (head,),
        key_values,
        closer,
        separator,
        end,
    )


def _commit(leads: Leads, without_calls: str) -> tuple[str | None, str]:
    found = tags(leads.call)
    for tag in found:
        if tag[0] not in without_calls:
            return tag[0], leads.call[tag.end() :]
    text = leads.call[found[-1].end() if found else 0 :].strip()
    if not text or text in leads.content:
        return None, leads.call
    return text, leads.call.rpartition(text)[2]


def _key_values(render: Callable[[dict[str, object]], str]) -> KeyValues:
    first, second = _KEYS

    def around(value: object, more: bool) -> tuple[str, str]:
        """What stands between the first key and its value, and what follows that value."""
        text = render({first: value, second: _STRING} if more else {first: value})
        text = text.partition(first)[2].partition(second)[0].replace(first, KEY)
        found = list(_SPELLED_VALUE.finditer(text))
        if not found:
            raise ValueError("the template does not write an argument's value")
        at = next((it for it in found if it[0] not in "[{"), found[0])
        if isinstance(value, list | dict):  # it starts with the last bracket before its number
            at = ([it for it in found if it[0] in "[{" and it.start() < at.start()] or [at])[-1]
        return text[: at.start()], text[at.end() :]

    before = {kind: around(_VALUES[kind], False)[0] for kind in ("string", "integer")}
    for kind, value in _VALUES.items():
        try:
            before[kind] = around(value, False)[0]
        except ValueError:
            before[kind] = before["integer"]
    if before["integer"] == before["string"]:  # nothing but the schema tells a value's type
        before = dict.fromkeys(before, before["string"])
    after_string, after_other = (
        Ends(around(value, True)[1], around(value, False)[1]) for value in (_STRING, 7717)
    )
    first_key = render({first: _STRING}).partition(first)[0]
    escapes = _ESCAPABLE not in render({first: _ESCAPABLE})
    cdata = CDATA[0] in render({first: "&"})
    quote = before["string"].removeprefix(before["integer"])
    quote = "" if quote in (before["string"], "'", '"') else quote
    return KeyValues(
        first_key, render({}), before, after_string, after_other, escapes, cdata, quote
    )


def _with_variants(calls: Calls, markup: Markup) -> Calls:
    """Models stray from their template: they leave out an id or a wrapping tag, or add a type."""
    others, tagged = [], []
    if calls.commit and calls.is_bare:
        others = [calls.commit.replace('"name"', '"type": "function", "name"')]
        tagged = [markup.from_spelling("<|python_tag|>") + it for it in (calls.commit, *others)]
    elif _OPEN_TAG.fullmatch(calls.from_commit) and not CONTROL.search(calls.commit or ""):
        others = [calls.from_commit.lstrip()]
    heads = list(calls.heads)
    for tag in tags(head := heads[0]):
        if head[tag.end() :].startswith(ID):
            heads.append(head[: tag.start()] + head[tag.end() + 1 :])
    leads = (*calls.leads, *others, *tagged)
    return replace(calls, leads=leads, heads=tuple(heads), other_leads=tuple(others))


def _with_harmony(syntax: Syntax) -> Syntax:
    """gpt-oss writes a header in more ways than its template does."""
    marked = syntax.markup.from_spelling
    starts = ["", "<|start|>assistant", "<|end|><|start|>assistant"]
    kinds = ["", " json", " code", " <|constrain|>json", "<|constrain|>json"]
    channels = ["", "<|channel|>commentary", "<|channel|>analysis"]
    content_leads = [
        marked(f"{start}<|channel|>{channel}{kind}<|message|>")
        for start, channel, kind in product(starts, ("final", "commentary"), kinds)
    ]
    reasoning = syntax.reasoning and syntax.reasoning._replace(
        again=marked("<|start|>assistant<|channel|>analysis<|message|>")
    )
    syntax = replace(syntax, content_leads=tuple(content_leads), reasoning=reasoning)
    if not syntax.calls:
        return syntax
    leads = [marked(f"{start}{to} to=functions.") for start, to in product(starts, channels)]
    heads = [marked(f"{NAME}{to}{kind}<|message|>") for to, kind in product(channels, kinds)]
    calls = replace(syntax.calls, leads=tuple(leads), heads=(*syntax.calls.heads, *heads))
    return replace(syntax, calls=calls)
