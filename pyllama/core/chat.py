"""Rendering a chat template so that only the template can produce control tokens."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pyllama.core.vocabulary import Vocabulary
from pyllama.raw import lib

_TRAINING_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")
_EDITS_TEXT = re.compile(r"[.|]\s*(replace|r?split|upper|lower|title|capitalize)\b")
_TAG = re.compile(r"""['"]([<\[][^\s'"]+[>\]])['"]""")


class _Disguise:
    """Hides control-token spellings in the caller's text while the template runs.

    Their first character becomes digits that nobody can guess, which every filter leaves alone.
    """

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        self._openers = _openers(template, vocabulary)
        self._mark = f"{secrets.randbelow(10**24):024}"

    def put_on(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._hide(value)
        if isinstance(value, Mapping):
            return {self.put_on(key): self.put_on(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.put_on(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise TypeError(
            f"a chat holds text, numbers, lists and dicts, not a {type(value).__name__}"
        )

    def take_off(self, text: str) -> str:
        return re.sub(self._mark + r"(\d{7})", lambda found: chr(int(found[1])), text)

    def _hide(self, text: str) -> str:
        pattern = self._vocabulary.control_pattern
        starts = {opener.start() for opener in self._openers.finditer(text)}
        found = pattern.search(text)
        while found:  # overlapping ones too
            starts.add(found.start())
            found = pattern.search(text, found.start() + 1)
        # The start of a spelling at the very end could be completed by the text that follows.
        end = len(text.rstrip())
        beginnings = self._vocabulary.control_beginnings
        nearby = range(max(0, end - self._vocabulary.longest_piece), end)
        starts.update(start for start in nearby if text[start:end] in beginnings)
        if not starts:
            return text
        characters = list(text)
        for start in starts:
            characters[start] = f"{self._mark}{ord(text[start]):07}"
        return "".join(characters)


@functools.lru_cache(maxsize=16)
def _openers(template: str, vocabulary: Vocabulary) -> re.Pattern[str]:
    """What to hide besides from a template that edits text, and so could make a spelling of it.

    That is every character that opens one, except in a tag that the template looks for.
    """
    firsts = {spelling[0] for spelling in vocabulary.control_by_spelling}
    openers = re.escape("".join(first for first in firsts if re.match(r"[^\w\s]", first)))
    if not openers or not _EDITS_TEXT.search(template):
        return re.compile("(?!)")
    tags = set(_TAG.findall(template)) - vocabulary.control_beginnings
    return re.compile(f"(?!{'|'.join(map(re.escape, tags)) or '(?!)'})[{openers}]")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    # The settings and helpers that templates are written for: those of transformers.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    as_if = _TRAINING_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], source)
    return environment.from_string(as_if)


def _check(messages: Any) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError('messages must be a list like [{"role": "user", "content": "Hi"}]')
    if not messages:
        raise ValueError("messages is empty; give at least one")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict with a role and content")
        role = message.get("role")
        if not isinstance(role, str) or not re.fullmatch(r"[\w -]+", role):
            raise ValueError(f'message {index} needs a role such as "user", not {role!r:.80}')
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ValueError(f"message {index} needs text as its content")


def render(
    template: str,
    vocabulary: Vocabulary,
    tokenize: Callable[[str], list[int]],
    trusted: Mapping[str, Any],
    untrusted: Mapping[str, Any],
) -> list[int]:
    _check(untrusted["messages"])
    disguise = _Disguise(vocabulary, template)
    try:
        variables = disguise.put_on(untrusted)
    except RecursionError:
        raise ValueError("the chat is nested too deeply, or contains itself") from None
    try:
        rendered = _compile(template).render({**trusted, **variables})
    except Exception as error:
        reason = disguise.take_off(str(error))
        raise ValueError(f"the chat template cannot render these messages: {reason}") from error

    parts = vocabulary.control_pattern.split(rendered)
    texts = parts[::2]
    controls = [vocabulary.control_by_spelling[spelling] for spelling in parts[1::2]]
    for index, control in enumerate(controls):
        if vocabulary.attributes[control] & lib.LLAMA_TOKEN_ATTR_LSTRIP:
            texts[index] = texts[index].rstrip()
        if vocabulary.attributes[control] & lib.LLAMA_TOKEN_ATTR_RSTRIP:
            texts[index + 1] = texts[index + 1].lstrip()
    tokens: list[int] = []
    for index, text in enumerate(texts):
        tokens += tokenize(disguise.take_off(text)) if text else []
        tokens += controls[index : index + 1]
    return tokens
