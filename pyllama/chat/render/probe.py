"""Finding out what a template accepts, by rendering small chats and looking for their words."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pyllama.chat.render.call_form import CallForm, find_call_form
from pyllama.chat.render.capabilities import THINKING_PART, THOUGHTS_BLOCK, Capabilities
from pyllama.chat.render.escaping import TAG
from pyllama.chat.render.fields import adapt_fields, with_optional_fields
from pyllama.chat.render.messages import REASONING_KEYS, Message, plain
from pyllama.chat.render.reasoning import THINK
from pyllama.chat.render.sandbox import Program

_TOOLS = with_optional_fields(
    [
        {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": {"key": {"type": "string"}}}},
        }
        for name in ("zq_tool1", "zq_tool2")
    ]
)


def _say(role: str, word: str, **fields: Any) -> Message:
    return {"role": role, "content": word, **fields}


def _calling(*numbers: int, text: str = "", **fields: Any) -> list[Message]:
    """An assistant's calls, and then their results."""
    calls, results = [], []
    for number in numbers:
        id_, name = f"call_with_a_long_id{number}", f"zq_tool{number}"
        function = {"name": name, "arguments": f'{{"key": "zq_value{number}"}}'}
        calls.append({"id": id_, "type": "function", "function": function})
        results.append(_say("tool", f"zq_result{number}", tool_call_id=id_, name=name))
    return [_say("assistant", text, tool_calls=calls, **fields), *results]


_SYSTEM, _LATER_SYSTEM = _say("system", "zq_system"), _say("system", "zq_later")
_USER, _NEXT_USER = _say("user", "zq_question"), _say("user", "zq_again")
_REPLY, _NEXT_REPLY = _say("assistant", "zq_answer"), _say("assistant", "zq_more")
# Gemma 4 opens its reasoning with a tag and a word: "<|channel>thought".
_AROUND_THOUGHT = re.compile(rf"((?:{TAG.pattern})\w*?)\s*zq_thought\s*({TAG.pattern})")


def probe(program: Program) -> Capabilities:
    prober = _Prober(program)
    every_role = frozenset({"system", "user", "assistant", "tool"})
    if not prober.adopt([_USER], {}, {"needs_tool_list": True}, {"needs_parts": every_role}):
        return prober.can
    prober.note(chats=True)
    prober.adopt([_USER, _REPLY, _NEXT_USER], {}, {"needs_reasoning": True})
    prober.find_calls()
    prober.find_reasoning()
    if prober.can.writes_calls:
        prober.find_text_beside_calls()
    prober.find_turns()
    prober.find_parts()
    return prober.can


def probe_call_form(program: Program, can: Capabilities, markers: Iterable[str]) -> CallForm:
    """For a template that lists tools, but writes no calls."""
    prober = _Prober(program)
    prober.can = can
    return find_call_form(prober.render([_USER], shows_tools=True), ["zq_tool"], markers)


class _Prober:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.can = Capabilities()

    def note(self, **found: Any) -> None:
        self.can = replace(self.can, **found)

    def render(self, chat: list[Message], prompt: bool = True, **trial: Any) -> str:
        """The text, or nothing if the template refuses."""
        can = replace(self.can, **trial)
        uses_tools = trial.get("shows_tools") or any("tool_calls" in each for each in chat)
        tools = _TOOLS if uses_tools else [] if can.needs_tool_list else None
        variables = plain({"messages": adapt_fields(chat, can), "tools": tools})
        try:
            return self._program.run(
                variables | {"add_generation_prompt": prompt, "bos_token": "", "eos_token": ""}
            )
        except Exception:
            return ""

    def shows(self, chat: list[Message], *also: str, **trial: Any) -> bool:
        text = self.render(chat, chat[-1]["role"] != "assistant", **trial).lower()
        words = [each["content"] for each in chat if isinstance(each["content"], str)]
        printed_as_python = "'text': 'zq_" in text or '"text": "zq_' in text
        return not printed_as_python and all(word in text for word in (*words, *also))

    def adopt(self, chat: list[Message], *trials: dict[str, Any], also: str = "") -> bool:
        """Take on the first of the trials under which the chat is shown."""
        for trial in trials:
            if self.shows(chat, also, **trial):
                self.note(**trial)
                return True
        return False

    def find_calls(self) -> None:
        self.note(shows_tools="zq_tool1" in self.render([_USER], shows_tools=True))
        chat = [_USER, *_calling(1)]
        self.note(shows_results=self.shows(chat))
        as_user = [*chat[:-1], {"role": "user", "content": chat[-1]["content"]}]
        self.note(results_as_user=self.render(chat) == self.render(as_user))
        trials = [
            {"arguments": arguments, "null_beside_calls": null, "ids": ids, "writes_calls": True}
            for ids in ("any", "nine characters")
            for null in (False, True)
            for arguments in ("dict", "text")
        ]
        if not self.adopt(chat, *trials, also="zq_value1"):
            return
        with_null = self.render(chat, null_beside_calls=True)
        if "zq_value1" in with_null and len(with_null) < len(self.render(chat)):
            self.note(null_beside_calls=True)
        text, from_text = self.render(chat), self.render(chat, arguments="text")
        if self.can.arguments == "dict" and text == from_text:
            self.note(arguments="either")
        elif "{'key': 'zq_value1'}" in text and '{"key": "zq_value1"}' in from_text:
            self.note(arguments="text")
        if "functions.zq_tool1:0" in text and "call_with_a_long_id1" in text:
            self.note(ids="name and index")
        self.note(parallel_calls=self.shows([_USER, *_calling(1, 2)], "zq_value1", "zq_value2"))

    def find_reasoning(self) -> None:
        self.note(opens_reasoning=self.render([_USER]).rstrip().endswith(THINK[0]))
        forms = [{"reasoning": form} for form in (*REASONING_KEYS, THINKING_PART, THOUGHTS_BLOCK)]
        chats = [([_USER, {**_REPLY, "reasoning_content": "zq_thought"}], forms)]
        if self.can.writes_calls:  # some show reasoning only beside a call
            calling = [_USER, *_calling(1, reasoning_content="zq_thought")]
            chats.append((calling, forms[: len(REASONING_KEYS)]))
        for chat, trials in chats:
            if self.adopt(chat, *trials, also="zq_thought"):
                tags = _AROUND_THOUGHT.search(self.render(chat, prompt=False))
                self.note(reasoning_tags=(tags[1], tags[2]) if tags else THINK)
                return

    def find_text_beside_calls(self) -> None:
        chat = [_USER, *_calling(1, text="zq_aside")]
        if self.shows(chat, "zq_value1"):
            if not self.render([_USER, *_calling(1, text="zq_aside", reasoning_content="x")]):
                self.note(text_beside_calls="as reasoning")
            return
        prompt = self.render([_USER], shows_tools=True)
        reply = self.render([_USER, _REPLY], False, shows_tools=True)
        call = self.render([_USER, *_calling(1)])
        opening, name, _ = call.removeprefix(prompt).partition("zq_tool1")
        if reply.startswith(prompt + "zq_answer") and call.startswith(prompt) and name:
            self.note(text_beside_calls="inserted", call_opening=opening)
        else:
            self.note(text_beside_calls="own message")

    def find_turns(self) -> None:
        system = self.shows([_SYSTEM, _USER]) and self.shows([_SYSTEM, _USER, _REPLY])
        developer = [{**_SYSTEM, "role": "developer"}, _USER]
        self.note(
            system=system,
            later_system=self.shows([_SYSTEM, _USER, _REPLY, _LATER_SYSTEM, _NEXT_USER])
            and self.shows([_SYSTEM, _LATER_SYSTEM, _USER]),
            developer="developer" in self._program.words
            and self.shows(developer)
            and self.render(developer) != self.render([_SYSTEM, _USER]),
            repeats_roles=self.shows([_USER, _NEXT_USER, _REPLY, _NEXT_REPLY, _USER]),
            assistant_first=self.shows([_REPLY, _USER]),
            user_after_result=self.shows([_USER, *_calling(1), _NEXT_USER]),
        )
        self.adopt([_USER, _say("assistant", ""), _NEXT_USER], {}, {"empty_reply": " "})

    def find_parts(self) -> None:
        chats = {
            "system": [_SYSTEM, _USER],
            "user": [_USER],
            "assistant": [_USER, _REPLY, _NEXT_USER],
            "tool": [_USER, *_calling(1)],
        }
        reads = {
            r
            for r, chat in chats.items()
            if self.shows(chat, needs_parts=self.can.needs_parts | {r})
        }
        needs = {
            r for r in reads if not self.shows(chats[r], needs_parts=self.can.needs_parts - {r})
        }
        self.note(reads_parts=frozenset(reads), needs_parts=frozenset(needs))
