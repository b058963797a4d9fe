r"""The grammar that lets a model write only valid calls and answers, in its template's syntax.

It is built from the same `Syntax` that the parser reads by, in llguidance's Lark notation. Take
Qwen3's template, a vocabulary in which <tool_call> and </tool_call> are the control tokens 292 and
289, and one tool named "go". With tool_choice="auto" the model is free until it writes token 292.
From there it is held to this (with runs of one-character terms joined, to be readable):

    start: "\n{\"name\": \"" rule_3 rule_4           after the trigger: a call, and any further ones
    rule_1: %lark { ... }                            the JSON that fits go's schema
    rule_2: rule_1 "}\n" <[289]>                     the arguments, and the call's closer
    rule_3: ("go" "\", \"arguments\": ") rule_2      one call: a header and its arguments
    rule_4: (/[ \n]{0,3}/ <[292]> "\n{\"name\": \"" rule_3)* /[ \n]{0,3}/ <otherwise_end>?

llguidance's lexer is greedy and never goes back, which explains two habits here. A marker is
written as one term for each character, so that no term can run on into the next one. And free text
before a marker is a *lazy* rule, which stops at the first place where the marker matches.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pyllama.chat.parse.parser import Section
from pyllama.chat.parse.syntax import (
    CDATA_CLOSER,
    CDATA_OPENER,
    CONTROL,
    ID,
    INDEX,
    KEY,
    MAX_SPACE,
    NAME,
    CallSyntax,
    KeyValueSyntax,
    Prefixes,
    Syntax,
    ValueSuffixes,
    atoms,
    common_start,
    tags,
)
from pyllama.chat.tools import ToolParameters
from pyllama.constraints.any_order import Member, Spelling, any_order
from pyllama.constraints.cache import cached
from pyllama.constraints.chat_schema import ChatSchema
from pyllama.constraints.json_schema.arguments import Argument, arguments_of, branches_of, of_types
from pyllama.constraints.json_schema.bare_strings import bare_string, not_starting_with
from pyllama.constraints.json_schema.loosening import shared_time_limit
from pyllama.constraints.json_schema.parts import ENFORCED, as_dict, resolve
from pyllama.constraints.json_schema.validation import check_fits
from pyllama.constraints.lark import OTHERWISE_END, Lark, literal
from pyllama.constraints.unordered_json import unordered_json

# Bounds on `_quoted_collection`, which would never end for a schema that refers to itself.
_MAX_DEPTH, _MAX_RULES = 3, 1500

_ANY_TEXT = "/(?s:.*)/"
_ESCAPED_TEXT = r"/([^\\'\x22\n]|\\[nrt\\'\x22])*/"
_PLACEHOLDERS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,3}/", KEY: "/[A-Za-z0-9_.$-]{1,256}/"}
_SPACE = rf"/\s{{0,{MAX_SPACE}}}/"
_SPACE_BEFORE_MARKER = r"/[ \n]{0,3}/"

_UNQUOTED_KEY = re.compile(r"[\w.$-]+")
_PLAIN_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}


class _ValueForm(NamedTuple):
    """One way to write an argument's value."""

    before: str
    """The marker between the key and the value."""
    term: str
    """The Lark term for the value."""
    after: ValueSuffixes


class ReplyGrammar:
    """Builds the grammar of one reply. Most methods return a Lark term, and add rules for it."""

    def __init__(
        self,
        syntax: Syntax,
        start: Section,
        schemas: Mapping[str, ToolParameters],
        parallel_calls: bool,
    ) -> None:
        """`schemas` has the parameters of each tool that may be called."""
        self._syntax, self._start = syntax, start
        self._rules = ["TEXT: /(?s:.+)/"]
        self._rule_names: dict[tuple[str, bool, bool], str] = {}  # by the arguments of `_rule`
        self._marker_terms: dict[str, str] = {}  # every argument has the same few markers
        self._arguments: dict[str, str] = {}  # for each tool, the term for what follows its header
        self._further_calls = ""  # the term for what follows the first call
        self._calls = ""  # the term for all calls, from the first one's header on
        if syntax.calls and schemas:
            self._define_calls(syntax.calls, schemas, parallel_calls)

    def answer_or_calls(self, answer_schema: ChatSchema | None) -> Lark:
        """After any reasoning, allow only JSON that fits the schema, or calls to the tools."""
        answer = None
        if answer_schema:
            # People order an answer's fields on purpose, such as the reasons before the verdict.
            answer = self._rule(unordered_json(answer_schema.closed, required_in_order=True).term)
        end = self._terms(self._before_turn_end(self._syntax.content_end))

        def body(prefixes: Prefixes) -> str:
            options = [f"{self._prefix(prefixes.content)} {answer} ({end})?"] if answer else []
            options += [f"{self._prefix(prefixes.call)} {self._calls}"] if self._calls else []
            return " | ".join(options)

        # The parser lets a trigger that is a control token end reasoning that was never closed.
        calls, unclosed = self._syntax.calls, ""
        if calls and self._calls and calls.trigger and CONTROL.fullmatch(calls.trigger):
            unclosed = f"TEXT? {self._terms(calls.trigger + calls.after_trigger)} {self._calls}"
        return self._with_reasoning(body, unclosed)

    def text_or_calls(self) -> Lark:
        """Allow any text, but make a call valid once it has begun."""
        calls, controls = self._syntax.calls, self._syntax.controls
        assert calls
        if calls.trigger is None:
            return self._with_reasoning(self._content_or_calls)
        after_trigger = f"{self._terms(calls.after_trigger)} {self._calls}"
        if CONTROL.fullmatch(calls.trigger):  # the sampler starts the grammar at that token
            return self._lark(after_trigger, trigger=(controls.tokens[calls.trigger],))

        # The trigger is plain text, so the grammar must follow the whole reply to notice it.
        trigger, *variants = map(_with_any_space, (calls.trigger, *calls.variant_prefixes))
        if calls.is_bare_json:
            # Other JSON starts the same way. A call has begun only at the quote after a tool's
            # name, which is the header's second character.
            any_prefix, header = f"({' | '.join([trigger, *variants])})", calls.headers[0]
            options = [
                f"{self._text_through(f'{any_prefix} {literal(name + header[1])}')} "
                f"{self._terms(header[2:])} {arguments} {self._further_calls}"
                for name, arguments in self._arguments.items()
            ]
        else:
            options = [f"{self._text_through(trigger)} {after_trigger}"]
            options += [f"{self._text_through(variant)} {self._calls}" for variant in variants]
        # TEXT matches no control token, so the ones that a reply may hold are allowed by their ids.
        ids = [
            f"<[{token}]>"
            for character, token in controls.tokens.items()
            if controls.before_ending(character)
        ]
        free = f"(TEXT? ({' | '.join(ids)}))*" if ids else ""
        return self._with_reasoning(lambda _: f"{free} (TEXT? | {' | '.join(options)})")

    def _content_or_calls(self, prefixes: Prefixes) -> str:
        """The body of a reply whose calls have no trigger, and differ only in their prefix."""
        calls = self._syntax.calls
        assert calls
        prefix = "" if self._start is Section.CONTENT else prefixes.content
        texts = [f"TEXT? {self._terms(self._before_turn_end(self._syntax.content_end))}"]
        # Calls can follow the content, unless generation would end on the way to them.
        between = calls.prefix_after_content
        if between and between == self._syntax.controls.before_ending(between):
            texts.append(f"{self._text_until(between)} {self._calls}")
        content = f"{self._terms(prefix)} ({' | '.join(texts)})"
        return f"{content} | {self._terms(prefixes.call)} {self._calls}" if prefix else content

    def _with_reasoning(self, body: Callable[[Prefixes], str], unclosed: str = "") -> Lark:
        """The whole grammar: free reasoning, where the model may reason, and then the body.

        `body` makes the term for the content or calls that follow the given prefixes. `unclosed`
        is a term for reasoning that runs straight into a call.
        """
        reasoning = self._syntax.reasoning
        if not reasoning or self._start is Section.CONTENT:
            return self._lark(body(self._syntax.at_start))
        reasoned = f"{self._text_until(reasoning.closer)} ({body(reasoning.after)})"
        reasoned = f"({reasoned} | {unclosed})" if unclosed else reasoned
        if self._start is Section.REASONING:
            return self._lark(reasoned)
        direct = body(self._syntax.at_start)
        if not (opener := reasoning.opener.rstrip()):
            return self._lark(direct)
        # If the reply may also start with free text, that would swallow an opener that is text.
        # A lazy rule wins over it.
        text = CONTROL.split(opener)[0]
        lazy = self._rule(literal(text), lazy=True) if "TEXT" in direct and text.strip() else ""
        rest = self._terms(opener[len(text) if lazy else 0 :])
        return self._lark(f"{lazy} {rest} {reasoned} | {direct}")

    @shared_time_limit
    def _define_calls(
        self, calls: CallSyntax, schemas: Mapping[str, ToolParameters], parallel: bool
    ) -> None:
        options = []
        for name, parameters in schemas.items():
            schema = parameters.closed
            if calls.key_values:
                branches = map(arguments_of, branches_of(schema))
                arguments = " | ".join(self._key_values(calls.key_values, b) for b in branches)
            else:
                arguments = f"{self._json(schema)} {self._terms(calls.closer, {NAME: name})}"
            self._arguments[name] = self._rule(arguments)
            headers = " | ".join(self._terms(each, {NAME: name}) for each in calls.headers)
            options.append(f"({headers}) {self._arguments[name]}")
        call = self._rule(" | ".join(options))
        self._further_calls = self._rule(self._after_call(calls, call, parallel))
        self._calls = f"{call} {self._further_calls}"

    def _after_call(self, calls: CallSyntax, call: str, parallel: bool) -> str:
        """Any further calls, and what closes them."""
        end = self._before_turn_end(calls.end)
        if not parallel or calls.separator is None:
            return self._terms(end)
        if end:
            return f"({self._terms(calls.separator)} {call})* {self._terms(end)}"
        # Nothing closes the calls, so a model may break the line and go on in prose. If only a
        # call could follow, it would be forced to make one after another that it never meant.
        another = f"{_SPACE_BEFORE_MARKER} {self._terms(calls.separator.lstrip())} {call}"
        return f"({another})* {_SPACE_BEFORE_MARKER} {OTHERWISE_END}"

    def _json(self, schema: str) -> str:
        return self._rule(unordered_json(schema).term)

    def _key_values(self, syntax: KeyValueSyntax, arguments: Sequence[Argument]) -> str:
        """Arguments that are written one by one, in any order, up to the end of the call."""
        names = [each.name for each in arguments if each.name is not None]
        members = [self._member(syntax, each, names) for each in arguments]
        options = []
        if members:
            term, rules = any_order(f"members_{len(self._rules)}", members)
            self._rules += rules
            options.append(f"{self._terms(syntax.before_first_key)} {term}")
        if not any(each.required for each in arguments):
            options.append(self._terms(syntax.no_arguments))
        return f"({' | '.join(options)})"

    def _member(self, syntax: KeyValueSyntax, argument: Argument, listed: list[str]) -> Member:
        """One key with its value. An argument with no name is any key that is not `listed`."""
        if argument.name is None:
            unlisted = f" & ~({' | '.join(map(literal, listed))})" if listed else ""
            key, names = self._rule(_PLACEHOLDERS[KEY] + unlisted, lexeme=True), {}
        else:
            key, names = literal(argument.name), {KEY: argument.name}
        spellings = [
            Spelling(
                self._rule(f"{key} {self._rule(self._terms(form.before))} {form.term}"),
                self._rule(self._terms(form.after.to_next_key, names)),
                self._rule(self._terms(form.after.to_call_end, names)),
            )
            for form in self._value_forms(syntax, argument)
        ]
        return Member(spellings, argument.required, repeats=argument.name is None)

    def _value_forms(self, syntax: KeyValueSyntax, argument: Argument) -> list[_ValueForm]:
        """A form for each group of the argument's types that the template writes alike."""
        forms, other_types = [], argument.types - {"string"}
        if "string" in argument.types:
            allowed = _string_terminal(syntax, argument)
            forms.append(self._string_form(syntax, allowed))
            if not allowed and syntax.is_untyped:
                return forms  # any text is allowed already, and the parser gives it its type
        for before in dict.fromkeys(syntax.before_value[kind] for kind in sorted(other_types)):
            types = frozenset(kind for kind in other_types if syntax.before_value[kind] == before)
            schema = of_types(argument.schema, types)
            if collection := self._quoted_collection(syntax, argument):
                values = [collection, '"null"'] if None in _words(schema) else [collection]
            else:
                values = [self._json(schema)]
            # Templates print these three as Python does, so models have learned to as well.
            values += [literal(str(word)) for word in _words(schema)]
            forms.append(_ValueForm(before, f"({' | '.join(values)})", syntax.after_other))
        return forms

    def _string_form(self, syntax: KeyValueSyntax, allowed: str | None) -> _ValueForm:
        r"""The form of a string that matches the terminal `allowed`, or of any string.

        Nothing in the string itself tells the lexer where it ends. So its lexeme includes the
        text that always follows it, such as "\n</parameter>\n", and is lazy. If a control token
        follows, the lexeme need not be lazy, because no text can run past one.
        """
        always_follows = common_start(*syntax.after_string).partition(KEY)[0]
        stop, *after_control = CONTROL.split(always_follows, maxsplit=1)
        text = _ESCAPED_TEXT if syntax.escapes else _ANY_TEXT
        if closing := tags(stop):
            # The parser would end the string at this tag whatever white space is around it, so
            # the string must not hold the tag at all.
            text = f"{not_starting_with(f'{_ANY_TEXT} {literal(closing[0][0])}')} & {text}"
        text = f"({allowed}) & {text}" if allowed else text
        if syntax.cdata:  # the parser takes the opener for the start of a section, which must end
            opener, closer = literal(CDATA_OPENER), literal(CDATA_CLOSER)
            text = f"({text}) & {not_starting_with(opener)} | {opener} ({text}) {closer}"
        body = f"({text}) {literal(stop) if stop else ''}"
        term = self._rule(body, lazy=not after_control, lexeme=True)
        rest = ValueSuffixes(*(suffix[len(stop) :] for suffix in syntax.after_string))
        return _ValueForm(syntax.before_value["string"], term, rest)

    def _quoted_collection(self, syntax: KeyValueSyntax, argument: Argument) -> str | None:
        """A list or an object as Gemma 4 writes it, such as {at:<|"|>Rome<|"|>}.

        None if the template has no quote of its own, or if the schema is too much for these
        rules. The caller then holds the value to JSON, which the parser reads too.
        """
        if not syntax.quote or syntax.depth >= _MAX_DEPTH or len(self._rules) > _MAX_RULES:
            return None
        try:
            kind, members = _members_of(argument)
            if kind == "object":
                return self._key_values(syntax.inside("{", ":", "}"), members)
            earlier, last = [], []
            for form in self._value_forms(syntax.inside("[", "", "]"), members[0]):
                item = f"{self._terms(form.before)} {form.term}"
                earlier.append(f"{item} {self._terms(form.after.to_next_key)}")
                last.append(f"{item} {self._terms(form.after.to_call_end)}")
            return self._rule(f'"[" ("]" | ({" | ".join(earlier)})* ({" | ".join(last)}))')
        except ValueError:
            return None

    def _text_through(self, terminal: str) -> str:
        """Any text, up to the end of the first match of a Lark terminal."""
        return self._rule(f"{_ANY_TEXT} {terminal}", lazy=True)

    def _text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        marker = marker.lstrip()
        text = CONTROL.split(marker)[0]
        if not text:
            return f"TEXT? {self._terms(marker)}"
        return f"{self._text_through(literal(text))} {self._terms(marker[len(text) :])}"

    def _before_turn_end(self, marker: str) -> str:
        """A reply's last marker without the tag that ends the turn: "]" for Mistral's "]</s>".

        The grammar must not ask for that tag. The model ends with an end-of-generation token,
        which the sampler allows wherever the grammar is complete.
        """
        if (writable := self._syntax.controls.before_ending(marker)) != marker:
            return writable.rstrip()
        turn_end = tags(self._syntax.content_end)[-1:]
        return (marker.partition(turn_end[0][0])[0] if turn_end else marker).rstrip()

    def _prefix(self, marker: str) -> str:
        """A marker whose leading white space may vary, as it does between a template's replies."""
        space = _SPACE_BEFORE_MARKER if marker[:1].isspace() else ""
        return f"{space} {self._terms(marker.lstrip())}"

    def _terms(self, marker: str, names: Mapping[str, str] | None = None) -> str:
        """A term for each character of the marker. `names` has the text of some placeholders."""
        if names and (named := [each for each in names if each in marker]):
            terms = {each: literal(names[each]) for each in named}
            return " ".join(terms.get(character) or self._terms(character) for character in marker)
        if marker not in self._marker_terms:
            self._marker_terms[marker] = " ".join(map(self._term, marker)) or '""'
        return self._marker_terms[marker]

    def _term(self, character: str) -> str:
        if (token := self._syntax.controls.tokens.get(character)) is not None:
            return f"<[{token}]>"
        return _PLACEHOLDERS.get(character) or literal(character)

    def _rule(self, body: str, lazy: bool = False, lexeme: bool = False) -> str:
        """The name of a rule with this body, which is added unless it is there already.

        With `lexeme` or `lazy` the body is a terminal, which the lexer matches as one piece.
        """
        if (key := (body, lazy, lexeme)) in self._rule_names:
            return self._rule_names[key]
        name = self._rule_names[key] = f"rule_{len(self._rules)}"
        if lazy or lexeme:
            self._rules.append(f"{name.upper()}: {body}")
            body = name.upper()
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def _lark(self, start: str, trigger: tuple[int, ...] = ()) -> Lark:
        subject = "tool call" if self._calls else "response_format"
        return Lark("\n".join([f"start: {start}", *self._rules]), trigger, subject)


def _with_any_space(marker: str) -> str:
    """A terminal for a marker of plain text, with any white space between its atoms."""
    return f" {_SPACE} ".join(literal(atom) for atom in atoms(marker) if not atom.isspace())


def _string_terminal(syntax: KeyValueSyntax, argument: Argument) -> str | None:
    """The terminal for the argument's strings. None allows any text."""
    string = bare_string(of_types(argument.schema, frozenset(["string"])), syntax.escapes)
    if string.is_loosened and syntax.depth:  # the list or object around it is then held to JSON
        raise ValueError("its rules cannot be enforced without quotes")
    return string.terminal


@cached
def _words(schema: str) -> tuple[bool | None, ...]:
    """Those of None, True and False that fit the schema."""
    words = []
    for word in (None, True, False):
        with contextlib.suppress(ValueError):
            check_fits(schema, word)
            words.append(word)
    return tuple(words)


@cached
def _members_of(argument: Argument) -> tuple[str, Sequence[Argument]]:
    """Either "object" with the argument's properties, or "array" with its one kind of item.

    It is a `ValueError` if the schema has any rule besides those, such as `maxItems`.
    """
    part = root = json.loads(argument.schema)
    if part.keys() & ENFORCED == {"anyOf"}:  # look through "this or null"
        options = [each for each in part["anyOf"] if each != {"type": "null"}]
        part = as_dict(options[0]) if len(options) == 1 else part
    if part.keys() & ENFORCED == {"$ref"}:
        part = as_dict(resolve(root, part["$ref"]))
    keywords, types = (part.keys() & ENFORCED) - {"type"}, argument.types - {"null"}
    definitions = {"$defs": root.get("$defs", {})}
    if types == {"array"} and keywords == {"items"}:
        holder = {"properties": {"item": part["items"]}, "required": ["item"]}
        items = arguments_of(json.dumps(holder | definitions))
        if items[0].name:
            return "array", items
    lists_all_keys = part.get("properties") and part.get("additionalProperties", False) is False
    if types == {"object"} and lists_all_keys and keywords <= _PLAIN_OBJECT_KEYWORDS:
        members = arguments_of(json.dumps(part | definitions))
        names = [each.name or "" for each in members]
        if all(map(_UNQUOTED_KEY.fullmatch, names)) and set(part.get("required", ())) <= {*names}:
            return "object", members
    raise ValueError("not a plain list or object")
