"""Reads a rules file, whose format `docs/rules.md` describes. For example,

    function llama_memory_seq_div
        require d > 0, "the divisor is {d}"

is one `Block` of the kind `function`. It has one `Rule`, whose verb is `require`, whose expression
is `d > 0`, and which mentions the name `d`. Nothing here knows the headers.
"""

import ast
import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.model import Location

LLAMA_RULES = Path(__file__).with_name("rules") / "llama.rules"

_Form = Literal["nothing", "names", "expression", "assignment"]
# For each kind of block, its verbs and what follows each.
_VERBS: dict[str, dict[str, _Form]] = {
    "handle": {
        **dict.fromkeys(("shared", "part", "internal", "freed_with_kept"), "nothing"),
        **dict.fromkeys(("made_by", "freed_by", "keeps"), "names"),
    },
    "function": {
        **dict.fromkeys(("nullable", "reads", "allow", "keeps", "replaces", "borrows"), "names"),
        **dict.fromkeys(("per", "adopts", "clears", "overwrites"), "names"),
        **dict.fromkeys(("require", "check", "call", "after", "within"), "expression"),
        **dict.fromkeys(("releases", "reentrant"), "nothing"),
        "length": "assignment",
    },
    "struct": {
        **dict.fromkeys(("nullable", "allow"), "names"),
        **dict.fromkeys(("length", "until"), "assignment"),
        "require": "expression",
    },
    "callback": {"on_error": "expression"},
}
_API = (
    "address",
    "can_allocate",
    "first",
    "is_freed",
    "items",
    "notes",
    "null",
    "read",
    "scratch",
    "text",
)
_STATEMENTS = ("define", "from", "include", "ranged", "any_version")


@dataclass(frozen=True)
class Rule:
    location: Location
    verb: str
    names: tuple[str, ...] = ()
    """The words after the verb, or the left side of an assignment."""
    expression: str = ""
    message: str = ""
    """For `require`, the source of an f-string, if the rule gives one."""
    mentions: frozenset[str] = frozenset()
    """The variables that the expression and the message read."""


@dataclass(frozen=True)
class Block:
    location: Location
    kind: str
    patterns: tuple[str, ...]
    rules: list[Rule] = field(default_factory=list)


@dataclass
class Rules:
    blocks: list[Block] = field(default_factory=list)
    definitions: dict[str, Rule] = field(default_factory=dict)
    """For each name that `define` gives, a rule whose expression is its value."""
    imports: dict[str, str] = field(default_factory=dict)
    """For each name that `from` gives, its module."""
    ranged: list[Rule] = field(default_factory=list)
    any_version: set[str] = field(default_factory=set)
    """The names of the files that have that line."""


def read_rules(path: Path) -> Rules:
    rules = Rules()
    _read_into(rules, path, ())
    return rules


def mistake(location: Location, what: str, word: str = "", known: Iterable[str] = ()) -> Exception:
    """The error for a mistake in a rules file. It suggests the nearest of `known` to `word`."""
    near = difflib.get_close_matches(word, list(known), 1)
    return BindgenError(f"{location}: {what}" + (f"; did you mean {near[0]}?" if near else ""))


def _read_into(rules: Rules, path: Path, including: tuple[Path, ...]) -> None:
    block = None
    for location, line in _lines(path):
        word, rest = [*line.split(maxsplit=1), ""][:2]
        if line[0].isspace():
            if not block:
                raise mistake(location, "an indented rule must follow the first line of a block")
            block.rules.append(_rule(location, block.kind, word, rest))
        elif word in _VERBS:
            block = Block(location, word, _names(location, word, rest))
            rules.blocks.append(block)
        else:
            block = None
            _statement(rules, location, word, rest, (*including, path.resolve()))


def _lines(path: Path) -> Iterator[tuple[Location, str]]:
    """The lines that are neither blank nor comments. A backslash joins a line to the next."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BindgenError(f"Cannot read the rules in {path}: {error}") from None
    lines = enumerate(text.splitlines(), start=1)
    for number, line in lines:
        if line.strip() and not line.lstrip().startswith("#"):
            while line.rstrip().endswith("\\"):
                line = line.rstrip()[:-1] + next(lines, (0, ""))[1].lstrip()
            yield Location(path.name, number), line.rstrip()


def _statement(
    rules: Rules, location: Location, word: str, rest: str, including: tuple[Path, ...]
) -> None:
    if word == "any_version":
        rules.any_version.add(location.file)
    elif word == "ranged":
        rules.ranged.append(Rule(location, word, _names(location, word, rest)))
    elif word == "include":
        places = [folder / rest for folder in (including[-1].parent, LLAMA_RULES.parent)]
        path = next(filter(Path.is_file, places), None)
        if not path or path.resolve() in including:
            raise mistake(location, f"{rest} includes itself" if path else f"found no {places[0]}")
        _read_into(rules, path, including)
    elif word == "define":
        if not (found := re.fullmatch(r"(\w+)\s*\((.*?)\)\s*=(.*)", rest)):
            raise mistake(location, "write `define name(parameters) = expression`")
        tree = _parse(location, f"lambda {found[2]}: {found[3]}")
        rules.definitions[found[1]] = Rule(location, word, (), ast.unparse(tree), "", _reads(tree))
    elif word == "from":
        if not (found := re.fullmatch(r"([\w.]+)\s+import\s+([\w\s,]+)(#.*)?", rest)):
            raise mistake(location, "write `from module import name, name`")
        for name in found[2].replace(",", " ").split():
            rules.imports[name] = found[1]
    elif any(word in verbs for verbs in _VERBS.values()):
        raise mistake(location, f"`{word}` belongs in a block, so indent it")
    else:
        raise mistake(location, f"a line cannot start with `{word}`", word, (*_VERBS, *_STATEMENTS))


def _rule(location: Location, kind: str, verb: str, rest: str) -> Rule:
    verbs = _VERBS[kind]
    if verb in _VERBS:
        raise mistake(location, f"`{verb}` starts a block, so do not indent it")
    if verb not in verbs:
        raise mistake(location, f"a {kind} has no rule `{verb}`", verb, verbs)
    if verbs[verb] == "nothing":
        if rest.partition("#")[0]:
            raise mistake(location, f"nothing may follow `{verb}`")
        return Rule(location, verb)
    if verbs[verb] == "names":
        return Rule(location, verb, _names(location, verb, rest))
    names: tuple[str, ...] = ()
    if verbs[verb] == "assignment":
        left, equals, rest = rest.partition("=")
        if not equals:
            raise mistake(location, f"write `{verb} name = expression`")
        names = _names(location, verb, left)
    tree = _parse(location, rest)
    message: ast.expr | None = None
    if verb == "require" and isinstance(tree, ast.Tuple):
        match tree.elts:
            case [tree, ast.Constant(str(text))]:
                message = _parse(location, f"f{text!r}")
            case [tree, ast.JoinedStr() as formatted]:
                message = formatted
            case _:
                raise mistake(location, 'write `require condition, "message"`')
    if verb == "check" and isinstance(tree, ast.Compare):
        raise mistake(location, "`check` takes what gives a message; for a condition use `require`")
    if verb == "on_error" and not isinstance(tree, ast.Constant | ast.UnaryOp):
        raise mistake(location, "`on_error` takes a number, True or False")
    mentions = _reads(tree) | (_reads(message) if message else frozenset())
    source = ast.unparse(message) if message else ""
    return Rule(location, verb, names, ast.unparse(tree), source, mentions)


def _names(location: Location, verb: str, text: str) -> tuple[str, ...]:
    if not (names := tuple(text.partition("#")[0].replace(",", " ").split())):
        raise mistake(location, f"`{verb}` needs at least one name")
    return names


def _parse(location: Location, source: str) -> ast.expr:
    try:
        tree = ast.parse(source.strip(), mode="eval").body
    except SyntaxError as error:
        raise mistake(location, f"not a Python expression ({error.msg})") from None
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("api"), name) if name not in _API:
                raise mistake(location, f"api has no {name}", name, _API)
    return tree


def _reads(tree: ast.expr) -> frozenset[str]:
    """The variables that an expression reads and does not bind itself."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return frozenset(node.id for node in names) - bound
