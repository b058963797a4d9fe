"""Finds the rules of each function, struct and handle type, and refuses those that fit nothing.

A block's first line has names or glob patterns. A rule *fits* a function that has the parameters
which it mentions. It applies to those of the block's functions that it fits, and must fit at least
one. A condition must also fit each function that is given by name. So this reaches each function
that has both a `token` and a `vocab`, including those of a later version:

    function *
        require 0 <= token < llama_vocab_n_tokens(vocab)
"""

import ast
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from pyllama.bindgen import model as c
from pyllama.bindgen.checks.syntax import Block, Rule, Rules, mistake
from pyllama.bindgen.python_text import identifier, parameter_names, python_type

# Not all of Python's built-ins, since C's parameters are often called `len`, `type` or `id`.
_BUILTINS = ("abs", "all", "any", "bool", "int", "max", "min", "next", "range", "sum")
_NEED_A_POINTER = ("length", "until", "nullable", "reads")
_NEED_NO_NUMBER = ("keeps", "replaces", "borrows")
_NEED_A_HANDLE = ("adopts", "clears", "overwrites")


@dataclass(frozen=True)
class HandleType:
    """A struct that is under the ownership rules. `docs/rules.md` explains each field."""

    shared: bool
    internal: bool
    freed_with_kept: bool
    keeps: tuple[str, ...]
    made_by: frozenset[str]
    freed_by: tuple[str, ...]
    """Empty for a part."""


def target_of(ctype: c.CType | None) -> c.CType | None:
    """The type that `ctype` points to, or None if it is not a pointer."""
    resolved = ctype and ctype.resolved
    return resolved.target.resolved if isinstance(resolved, c.Pointer) else None


def struct_name(ctype: c.CType | None) -> str | None:
    """The name of `ctype`, or None if it is not a struct."""
    resolved = ctype and ctype.resolved
    return resolved.name if isinstance(resolved, c.Tag) and resolved.kind == "struct" else None


def is_callback(ctype: c.CType | None) -> bool:
    return isinstance(target_of(ctype), c.Signature)


def parameters_of(function: c.Function) -> dict[str, c.CType]:
    types = (each.type for each in function.signature.parameters)
    return dict(zip(parameter_names(function.signature), types, strict=True))


def fields_of(record: c.Record) -> dict[str, c.CType]:
    return {each.name: each.type for each in record.members if each.name}


class Matches:
    """The rules of one file, sorted by what they apply to in one API."""

    def __init__(self, api: c.Api, rules: Rules) -> None:
        self.api, self.definitions = api, rules.definitions
        self.functions = {each.name: each for each in api.all(c.Function)}
        self.records = {each.name: each for each in api.all(c.Record)}
        self.enums = {each.name: each for each in api.all(c.Enum)}
        self.handles: dict[str, HandleType] = {}
        self.ranged: set[str] = set()
        self.on_error: dict[str, str] = {}
        self.of_function: dict[str, list[Rule]] = defaultdict(list)
        self.of_struct: dict[str, list[Rule]] = {}
        self.dropped: list[c.Omission] = []
        """With `any_version`, the rules that do not fit a function or struct which they name."""
        self._any_version = rules.any_version
        self._typedefs = {each.name: each.type for each in api.all(c.Typedef)}
        constants = [*api.all(c.Constant), *(m for e in self.enums.values() for m in e.members)]
        self._globals = {"api", *_BUILTINS, *self.functions, *rules.imports}
        self._globals.update(each.name for each in constants)

        for name, definition in rules.definitions.items():
            if unknown := sorted(definition.mentions - self._globals):
                self._absent(definition.location, f"{unknown[0]} is not known", unknown[0])
            else:
                self._globals.add(name)
        for rule in rules.ranged:
            self.ranged.update(self._expand(rule.location, rule.names, "typedef", self._typedefs))
        blocks = defaultdict(list)
        for block in rules.blocks:
            blocks[block.kind].append(block)
        self._match_handles(blocks["handle"])
        for block in blocks["callback"]:
            callbacks = [name for name, it in self._typedefs.items() if is_callback(it)]
            for name in self._expand(block.location, block.patterns, "callback type", callbacks):
                self.on_error.update((name, rule.expression) for rule in block.rules)
        for block in blocks["struct"]:
            self._match_struct(block)
        for block in blocks["function"]:
            self._match_functions(block)

    def handle_of(self, ctype: c.CType | None) -> str | None:
        """The handle type that `ctype` points to, or that it is by value, as `llama_batch` is."""
        name = struct_name(target_of(ctype)) or struct_name(ctype)
        return name if name in self.handles else None

    def _absent(
        self, location: c.Location, what: str, word: str = "", known: Iterable[str] = ()
    ) -> None:
        """Refuse a name that the headers lack, unless it may be of another version."""
        if location.file not in self._any_version:
            raise mistake(location, what, word, known or self._globals)

    def _expand(
        self, location: c.Location, patterns: Iterable[str], kind: str, known: Collection[str]
    ) -> list[str]:
        found: list[str] = []
        for pattern in patterns:
            if not (names := fnmatch.filter(known, glob := pattern.removeprefix("!"))):
                self._absent(location, f"the binding has no {kind} {glob}", glob, known)
            found = found + names if glob == pattern else [it for it in found if it not in names]
        return list(dict.fromkeys(found))

    def _structs(self, location: c.Location, patterns: Iterable[str]) -> list[str]:
        """The tags of the structs that go by these names, which may be typedefs of pointers."""
        tags = {name: name for name in self.records}
        for name, ctype in self._typedefs.items():
            if tag := struct_name(ctype) or struct_name(target_of(ctype)):
                tags[name] = tag
        return [tags[name] for name in self._expand(location, patterns, "struct", tags)]

    def _match_handles(self, blocks: list[Block]) -> None:
        for block in blocks:
            for name in self._structs(block.location, block.patterns):
                if name in self.handles:
                    raise mistake(block.location, f"{name} has a handle block already")
                if handle := self._handle_type(name, block):
                    self.handles[name] = handle
        for rule in (rule for block in blocks for rule in block.rules if rule.verb == "keeps"):
            for name in set(self._structs(rule.location, rule.names)) - self.handles.keys():
                self._absent(rule.location, f"{name} needs a handle block of its own")

    def _handle_type(self, name: str, block: Block) -> HandleType | None:
        verbs = {rule.verb for rule in block.rules}
        if "part" in verbs and verbs & {"made_by", "freed_by", "shared"}:
            raise mistake(block.location, "a part is made, freed and shared with its holder")
        if "part" not in verbs and not verbs >= {"made_by", "freed_by"}:
            raise mistake(block.location, f"{name} needs `made_by` and `freed_by`, or `part`")
        listed: dict[str, list[str]] = defaultdict(list)
        for rule in block.rules:
            if rule.verb == "keeps":
                listed["keeps"] += self._structs(rule.location, rule.names)
            elif rule.names:
                listed[rule.verb] += self._makers_or_freers(name, rule)
        if "part" not in verbs and not listed["freed_by"]:
            return None  # This version frees it in a way that the rules do not know.
        return HandleType(
            shared="shared" in verbs,
            internal="internal" in verbs,
            freed_with_kept="freed_with_kept" in verbs,
            keeps=tuple(listed["keeps"]),
            made_by=frozenset(listed["made_by"]),
            freed_by=tuple(listed["freed_by"]),
        )

    def _makers_or_freers(self, handle: str, rule: Rule) -> list[str]:
        fitting = []
        for pattern in rule.names:
            names = self._expand(rule.location, [pattern], "function", self.functions)
            if rule.verb == "made_by":
                found = [name for name in names if handle in self._given_by(self.functions[name])]
            else:
                found = [name for name in names if handle == self._first_taken_by(name)]
            if names and not found:
                fault = "gives no" if rule.verb == "made_by" else "does not first take a"
                self._absent(rule.location, f"{pattern} {fault} {handle}")
            fitting += found
        return fitting

    def _first_taken_by(self, function: str) -> str | None:
        first = next(iter(parameters_of(self.functions[function]).values()), None)
        return struct_name(target_of(first)) or struct_name(first)

    def _given_by(self, function: c.Function) -> set[str | None]:
        """The structs that a function can hand out: as or in its result, or through a `T **`."""
        result, taken = function.signature.result, list(parameters_of(function).values())
        taken += [field for each in taken for field in self.field_types(each).values()]
        pointers = [result, *self.field_types(result).values(), *map(target_of, taken)]
        return {struct_name(result), *(struct_name(target_of(each)) for each in pointers)}

    def field_types(self, ctype: c.CType | None) -> dict[str, c.CType]:
        """The fields of `ctype`, of which there are none unless it is a struct."""
        return fields_of(self.records[name]) if (name := struct_name(ctype)) else {}

    def _match_struct(self, block: Block) -> None:
        for name in self._structs(block.location, block.patterns):
            fields, rules = fields_of(self.records[name]), self.of_struct.setdefault(name, [])
            for rule in block.rules:
                item = {"item": c.Builtin("void")} if rule.verb == "until" else {}
                if problem := self._problem(rule, fields | item):
                    self._drop(rule, name, *problem, fields)
                else:
                    rules.append(rule)

    def _match_functions(self, block: Block) -> None:
        names = self._expand(block.location, block.patterns, "function", self.functions)
        # Each name of `nullable a b` is a rule by itself, so that a pattern needs only one of them.
        rules = [
            replace(rule, names=(word,) if word else ())
            for rule in block.rules
            for word in rule.names or [""]
        ]
        for rule in rules:
            misfits = []
            for name in names:
                function = self.functions[name]
                known = parameters_of(function)
                if _sees_result(rule):
                    known = self._places_in_result(function.signature.result) | known
                if problem := self._problem(rule, known):
                    misfits.append((name, *problem, known))
                else:
                    self.of_function[name].append(rule)
            for misfit in misfits:
                if misfit[0] in block.patterns and rule.expression and not rule.names:
                    self._drop(rule, *misfit)
            if misfits and len(misfits) == len(names):
                self._fits_nothing(rule, block, misfits)

    def _fits_nothing(
        self, rule: Rule, block: Block, misfits: list[tuple[str, str, str, dict[str, c.CType]]]
    ) -> None:
        anywhere = {name for *_, known in misfits for name in known} | self._globals
        for word in sorted({*rule.names, *rule.mentions} - anywhere):
            self._absent(rule.location, f"no function here has {word}", word, anywhere)
        name, what, word, known = misfits[0]
        self._absent(rule.location, f"it fits no function here: {name} {what}", word, known)
        if rule.verb == "length" and name in block.patterns:
            self._drop(rule, *misfits[0])

    def _places_in_result(self, result: c.CType) -> dict[str, c.CType]:
        places = {"result": result}
        for name, ctype in self.field_types(result).items() if self.handle_of(result) else ():
            places[f"result.{name}"] = ctype
            places[f"result.{name}[]"] = target_of(ctype) or ctype
        return places

    def _problem(self, rule: Rule, known: dict[str, c.CType]) -> tuple[str, str] | None:
        """Why the rule does not fit these parameters or fields, and the word that is at fault."""
        known = {identifier(name): ctype for name, ctype in known.items()}
        for word in (*rule.names, *sorted(rule.mentions - self._globals)):
            if word not in known:
                return f"has no {word}", word
        for word in rule.names:
            if rule.verb in _NEED_A_POINTER and not target_of(known[word]):
                return f"has {word}, but not as a pointer", ""
            if rule.verb in _NEED_A_HANDLE and not self.handle_of(known[word]):
                return f"has {word}, but not as a handle", ""
            if rule.verb in _NEED_NO_NUMBER and python_type(known[word]):
                return f"has {word}, but as a number", ""
        return self._misuse(rule, known)

    def _misuse(self, rule: Rule, known: dict[str, c.CType]) -> tuple[str, str] | None:
        """The same for a call or a field in the expression, which would fail only when it ran."""
        for node in ast.walk(ast.parse(rule.expression)):
            match node:
                case ast.Call(ast.Name(name), given) if (
                    name in self.functions and name not in known
                ):
                    signature = self.functions[name].signature
                    is_open = signature.variadic or any(isinstance(it, ast.Starred) for it in given)
                    if len(given) != len(signature.parameters) and not is_open:
                        return f"would call {name} with {len(given)} arguments", ""
                case ast.Attribute(ast.Name(name), field) if struct_name(known.get(name)):
                    if field not in self.field_types(known[name]):
                        return f"has no {name}.{field}", field
        return None

    def _drop(self, rule: Rule, name: str, what: str, word: str, known: Iterable[str]) -> None:
        self._absent(rule.location, f"{name} {what}", word, [*known, *self._globals])
        self.dropped.append(c.Omission(rule.location, name, f"it {what}, so this rule is unused"))


def _sees_result(rule: Rule) -> bool:
    return rule.verb == "after" or (rule.verb == "length" and rule.names[0].startswith("result"))
