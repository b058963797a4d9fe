"""The grammar that makes a reply valid by construction, in the template's own syntax."""

from collections.abc import Callable, Mapping

from pyllama.chat.parse.markup import (
    CONTROL,
    ID,
    INDEX,
    KEY,
    MAX_SPACE,
    NAME,
    atoms,
    common_start,
    tags,
)
from pyllama.chat.parse.members import members_of
from pyllama.chat.parse.parser import Part
from pyllama.chat.parse.syntax import Calls, KeyValues, Leads, Syntax
from pyllama.constraints.any_order import Member, Spelling, any_order
from pyllama.constraints.json_schema.arguments import (
    Argument,
    arguments_of,
    bare_string,
    of_types,
)
from pyllama.constraints.json_schema.validation import check_can_be_checked, check_fits
from pyllama.constraints.lark import OTHERWISE_END, Lark, literal
from pyllama.constraints.unordered_json import unordered_json
from pyllama.errors import GrammarError

_DEEPEST, _MOST_RULES = 3, 1500  # a schema may hold itself
_ANY_TEXT = "/(?s:.*)/"
_ESCAPED_TEXT = r"/([^\\'\x22\n]|\\[nrt\\'\x22])*/"
_SLOTS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,3}/", KEY: "/[A-Za-z0-9_.$-]{1,256}/"}
_SPACE = rf"/\s{{0,{MAX_SPACE}}}/"
_BEFORE_LEAD = r"/[ \n]{0,3}/"


def _fits(schema: str, value: object) -> bool:
    try:
        check_fits(schema, value)
    except ValueError:
        return False
    return True


class ReplyGrammar:
    """`tools` maps each name that may be called to the JSON schema of its arguments."""

    def __init__(self, syntax: Syntax, start: Part, tools: Mapping[str, str], many: bool) -> None:
        self._syntax, self._start = syntax, start
        self._rules = ["TEXT: /(?s:.+)/"]
        self._calls = self._further_calls = ""
        self._names: dict[tuple[str, bool, bool], str] = {}
        self._arguments: dict[str, str] = {}
        if syntax.calls and tools:
            self._define_calls(syntax.calls, tools, many)

    def exact(self, answer: str | None, may_call: bool) -> Lark:
        """After any reasoning: an answer that fits the schema, or calls."""
        if answer:
            check_can_be_checked(answer)
        # People order an answer's fields on purpose, such as the reasons before the verdict.
        json = answer and self._rule(unordered_json(answer, required_in_order=True))
        end = self._terms(self._writable(self._syntax.content_end))

        def body(leads: Leads) -> str:
            options = [f"{self._lead(leads.content)} {json} ({end})?"] if json else []
            options += [f"{self._lead(leads.call)} {self._calls}"] if may_call else []
            return " | ".join(options)

        calls, unclosed = self._syntax.calls, ""
        if may_call and calls and calls.commit and CONTROL.fullmatch(calls.commit):
            unclosed = f"TEXT? {self._terms(calls.commit + calls.from_commit)} {self._calls}"
        return self._with_reasoning(body, unclosed)

    def automatic(self) -> Lark:
        """Free text, but a call that has begun is a valid one."""
        calls, markup = self._syntax.calls, self._syntax.markup
        assert calls
        if calls.commit is None:
            return self._with_reasoning(self._content_or_calls)
        rest = f"{self._terms(calls.from_commit)} {self._calls}"
        if CONTROL.fullmatch(calls.commit):
            return self._lark(rest, trigger=(markup.tokens[calls.commit],))
        words, *others = (
            f" {_SPACE} ".join(literal(it) for it in atoms(lead) if not it.isspace())
            for lead in (calls.commit, *calls.other_leads)
        )
        if calls.is_bare:  # up to the quote after the name
            words, head = f"({' | '.join([words, *others])})", self._terms(calls.heads[0][2:])
            begun = " | ".join(
                self._rule(f"{_ANY_TEXT} {words} {literal(name + calls.heads[0][1])}", lazy=True)
                + f" {head} {arguments} {self._further_calls}"
                for name, arguments in self._arguments.items()
            )
        else:
            begun = f"{self._rule(f'{_ANY_TEXT} {words}', lazy=True)} {rest}"
            for other in others:
                begun += f" | {self._rule(f'{_ANY_TEXT} {other}', lazy=True)} {self._calls}"
        controls = [
            f"<[{token}]>" for it, token in markup.tokens.items() if markup.before_ending(it)
        ]
        free = f"(TEXT? ({' | '.join(controls)}))*" if controls else ""
        return self._with_reasoning(lambda _: f"{free} (TEXT? | {begun})")

    def _content_or_calls(self, leads: Leads) -> str:
        """For a syntax in which a call starts with no more than its name."""
        calls, lead = self._syntax.calls, "" if self._start is Part.CONTENT else leads.content
        assert calls
        texts = [f"TEXT? {self._terms(self._writable(self._syntax.content_end))}"]
        if (gap := calls.after_content) and gap == self._syntax.markup.before_ending(gap):
            texts.append(f"{self._until(gap)} {self._calls}")
        content = f"{self._terms(lead)} ({' | '.join(texts)})"
        return f"{content} | {self._terms(leads.call)} {self._calls}" if lead else content

    def _with_reasoning(self, body: Callable[[Leads], str], unclosed: str = "") -> Lark:
        """`unclosed` is reasoning that a call ends, with no marker of its own."""
        reasoning = self._syntax.reasoning
        if not reasoning or self._start is Part.CONTENT:
            return self._lark(body(self._syntax.first))
        thought = f"{self._until(reasoning.closer)} ({body(reasoning.then)})"
        thought = f"({thought} | {unclosed})" if unclosed else thought
        if self._start is Part.REASONING:
            return self._lark(thought)
        direct = body(self._syntax.first)
        if not (opener := reasoning.opener.rstrip()):
            return self._lark(direct)
        text = CONTROL.split(opener)[0]  # lazy, or free text would swallow it
        lazy = self._rule(literal(text), lazy=True) if "TEXT" in direct and text.strip() else ""
        rest = self._terms(opener[len(text) if lazy else 0 :])
        return self._lark(f"{lazy} {rest} {thought} | {direct}")

    def _define_calls(self, calls: Calls, tools: Mapping[str, str], many: bool) -> None:
        options = []
        for name, schema in tools.items():
            check_can_be_checked(schema)
            if calls.key_values:
                arguments = self._key_values(calls.key_values, arguments_of(schema))
            else:
                arguments = f"{self._json(schema)} {self._terms(calls.closer, {NAME: name})}"
            self._arguments[name] = self._rule(arguments)
            heads = " | ".join(self._terms(each, {NAME: name}) for each in calls.heads)
            options.append(f"({heads}) {self._arguments[name]}")
        call = self._rule(" | ".join(options))
        self._further_calls = self._rule(self._after_call(calls, call, many))
        self._calls = f"{call} {self._further_calls}"

    def _after_call(self, calls: Calls, call: str, many: bool) -> str:
        """Any further calls, and what closes them."""
        end = self._writable(calls.end)
        if not many or calls.separator is None:
            return self._terms(end)
        if end:
            return f"({self._terms(calls.separator)} {call})* {self._terms(end)}"
        # Nothing closes the calls, so a model may break the line and go on in prose. If only a
        # call could follow, it would be forced to make one after another that it never meant.
        another = f"{_BEFORE_LEAD} {self._terms(calls.separator.lstrip())} {call}"
        return f"({another})* {_BEFORE_LEAD} {OTHERWISE_END}"

    def _json(self, schema: str) -> str:
        return self._rule(unordered_json(schema))

    def _key_values(self, syntax: KeyValues, arguments: list[Argument]) -> str:
        """The arguments in any order, up to the end of the call."""
        names = [each.name for each in arguments if each.name is not None]
        members = [self._member(syntax, each, names) for each in arguments]
        options = []
        if members:
            term, rules = any_order(f"members_{len(self._rules)}", members)
            self._rules += rules
            options.append(f"{self._terms(syntax.first_key)} {term}")
        if not any(each.required for each in arguments):
            options.append(self._terms(syntax.no_arguments))
        return f"({' | '.join(options)})"

    def _member(self, syntax: KeyValues, argument: Argument, listed: list[str]) -> Member:
        if argument.name is None:
            unlisted = f" & ~({' | '.join(map(literal, listed))})" if listed else ""
            key, names = self._rule(_SLOTS[KEY] + unlisted, lexeme=True), {}
        else:
            key, names = literal(argument.name), {KEY: argument.name}
        spellings = [
            Spelling(
                self._rule(f"{key} {self._rule(self._terms(before))} {value}"),
                *(self._rule(self._terms(end, names)) for end in ends),
            )
            for before, value, ends in self._spellings(syntax, argument)
        ]
        return Member(spellings, argument.required, repeats=argument.name is None)

    def _spellings(
        self, syntax: KeyValues, argument: Argument
    ) -> list[tuple[str, str, tuple[str, str]]]:
        """For each way to write it: what comes before the value, the value, and what is after."""
        ways, others = [], argument.types - {"string"}
        if "string" in argument.types:
            allowed = bare_string(of_types(argument.schema, ["string"]))
            # The value takes the text of its closer along, or nothing would tell where it ends.
            shared = common_start(*syntax.after_string).partition(KEY)[0]
            stop, *control = CONTROL.split(shared, maxsplit=1)
            text = _ESCAPED_TEXT if syntax.escapes else _ANY_TEXT
            if closing := tags(stop):  # the parser takes it with any white space around it
                text = f"~({_ANY_TEXT} {literal(closing[0][0])} {_ANY_TEXT}) & {text}"
            text = f"({allowed}) & {text}" if allowed else text
            value = self._rule(
                f"({text}) {literal(stop) if stop else ''}", lazy=not control, lexeme=True
            )
            more, last = (end[len(stop) :] for end in syntax.after_string)
            ways.append((syntax.before_value["string"], value, (more, last)))
            if not allowed and syntax.is_untyped:
                return ways  # any text is a string, and the schema types it afterwards
        for before in dict.fromkeys(syntax.before_value[kind] for kind in sorted(others)):
            kinds = [kind for kind in others if syntax.before_value[kind] == before]
            schema = of_types(argument.schema, kinds)
            if own := self._collection(syntax, argument):
                values = [own, *['"null"'] * _fits(schema, None)]
            else:
                values = [self._json(schema)]
            # Templates write these as Python does.
            values += [literal(str(word)) for word in (None, True, False) if _fits(schema, word)]
            ways.append((before, f"({' | '.join(values)})", syntax.after_other))
        return ways

    def _collection(self, syntax: KeyValues, argument: Argument) -> str | None:
        """A plain list or object with the family's own quotes. Any other is held to JSON."""
        if not syntax.quote or syntax.depth >= _DEEPEST or len(self._rules) > _MOST_RULES:
            return None
        try:
            kind, members = members_of(argument)
            if kind == "object":
                return self._key_values(syntax.inside("{", ":", "}"), members)
            more, last = [], []
            for before, value, ends in self._spellings(syntax.inside("[", "", "]"), members[0]):
                more.append(f"{self._terms(before)} {value} {self._terms(ends[0])}")
                last.append(f"{self._terms(before)} {value} {self._terms(ends[1])}")
            return self._rule(f'"[" ("]" | ({" | ".join(more)})* ({" | ".join(last)}))')
        except (ValueError, GrammarError):
            return None

    def _until(self, marker: str) -> str:
        """Any text, and then the marker."""
        text = CONTROL.split(marker := marker.lstrip())[0]
        if not text:
            return f"TEXT? {self._terms(marker)}"
        up_to = self._rule(f"{_ANY_TEXT} {literal(text)}", lazy=True)
        return f"{up_to} {self._terms(marker[len(text) :])}"

    def _writable(self, end: str) -> str:
        """What closes a reply, less the end of the turn, for which the model has its own token."""
        if (writable := self._syntax.markup.before_ending(end)) != end:
            return writable.rstrip()
        turn_end = tags(self._syntax.content_end)[-1:]
        return (end.partition(turn_end[0][0])[0] if turn_end else end).rstrip()

    def _lead(self, text: str) -> str:
        """Templates are not of one mind about the white space before a marker."""
        return f"{_BEFORE_LEAD * text[:1].isspace()} {self._terms(text.lstrip())}"

    def _terms(self, text: str, names: Mapping[str, str] | None = None) -> str:
        """A lexeme for each character, as the lexer is greedy and never goes back."""
        terms = {character: f"<[{id_}]>" for character, id_ in self._syntax.markup.tokens.items()}
        terms |= _SLOTS | {slot: literal(name) for slot, name in (names or {}).items()}
        return " ".join(terms.get(character) or literal(character) for character in text) or '""'

    def _rule(self, body: str, lazy: bool = False, lexeme: bool = False) -> str:
        if (key := (body, lazy, lexeme)) in self._names:
            return self._names[key]
        name = self._names[key] = f"rule_{len(self._rules)}"
        if lazy or lexeme:
            self._rules.append(f"{name.upper()}: {body}")
            body = name.upper()
        self._rules.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def _lark(self, start: str, trigger: tuple[int, ...] = ()) -> Lark:
        subject = "tool call" if self._calls else "response_format"
        return Lark("\n".join([f"start: {start}", *self._rules]), trigger, subject)
