"""Writes the JSON by which `pyllama.checked` wraps a binding, and lists what it leaves out."""

import json
from dataclasses import dataclass
from typing import Any

from pyllama.bindgen import model as c
from pyllama.bindgen.checks.function_code import Body
from pyllama.bindgen.checks.matching import (
    Matches,
    fields_of,
    parameters_of,
    struct_name,
    target_of,
)
from pyllama.bindgen.checks.ownership import ownership_facts
from pyllama.bindgen.checks.struct_code import Structs
from pyllama.bindgen.checks.syntax import Rules

FORMAT = 1  # `pyllama/checked/facts.py` refuses any other

_CTYPES_CHECKS = """

from pyllama.checked import reclaim as reclaim
from pyllama.checked import send as send
from pyllama.checked.ctypes_module import install as _install

bare = _install(globals(), r'''{json}''')
"""


@dataclass(frozen=True)
class Checks:
    json: str
    """JSON loads faster than Python compiles, so a function's code is compiled when it is used."""
    unchecked: tuple[c.Omission, ...]
    """The types, buffers and values that have no rule."""

    @property
    def ctypes_text(self) -> str:
        """The code to append to a ctypes module, which replaces its functions by checked ones."""
        return _CTYPES_CHECKS.format(json=self.json.replace("'''", "\\u0027" * 3))


def emit_checks(api: c.Api, rules: Rules, *, for_ctypes: bool) -> Checks:
    matches = Matches(api, rules)
    structs, functions = Structs(matches, for_ctypes), {}
    unchecked = [*matches.dropped, *_types_without_rules(matches)]
    fields = (ctype for each in matches.records.values() for ctype in fields_of(each).values())
    callbacks = {_unnamed(it) for it in map(target_of, fields) if isinstance(it, c.Signature)}
    for name, function in matches.functions.items():
        body = Body(matches, structs, function, for_ctypes)
        facts = _function_facts(matches, function, body)
        # A CFFI struct's field takes a C function but not a wrapper. So a function that is meant to
        # be such a callback, as `llama_opt_param_filter_all` is, has to stay as it is.
        is_for_field = not for_ctypes and _unnamed(function.signature) in callbacks
        if facts and not (is_for_field and "handles" not in facts):
            functions[name] = facts
        unchecked += [c.Omission(function.location, name, what) for what in body.unchecked]
    unchecked += structs.unchecked
    types = {
        name: {
            "shared": kind.shared,
            "freed_by": next(iter(kind.freed_by), None),
            "keeps": kind.keeps,
            "freed_with_kept": kind.freed_with_kept,
            "internal": kind.internal,
        }
        for name, kind in matches.handles.items()
    }
    definitions = {name: f"{name} = {it.expression}" for name, it in matches.definitions.items()}
    definitions |= {name: code for name, code in structs.code.items() if code}
    tables: list[dict[str, Any]] = [types, matches.on_error, definitions, rules.imports, functions]
    return Checks(f"[{FORMAT}, {', '.join(map(_one_per_line, tables))}]", tuple(unchecked))


def _function_facts(matches: Matches, function: c.Function, body: Body) -> dict[str, Any]:
    """The fields of the function's `Facts`, or nothing if it can be called as it is."""
    facts, result = ownership_facts(matches, function), function.signature.result
    if struct_name(result):  # The body itself takes charge of a struct that is returned by value.
        facts |= {"result": None, "action": None, "keeps": []}
    # A result of a type that no function frees is a part of the first handle, which is quick to
    # record. All other changes of ownership take the general path.
    gives_part = facts["result"] and not matches.handles[facts["result"]].freed_by
    changes = facts["action"] not in (None, "frees") and not gives_part
    lists = facts["outputs"], facts["keeps"], facts["clears"]
    facts["code"] = body.code(has_effects=bool(changes or any(lists) or body.holds_handles))
    facts["buffers"] = body.buffers
    facts = {key: value for key, value in facts.items() if value}
    # A function with no result is there for what it does, and that may be to call a callback.
    if facts or result.resolved == c.Builtin("void"):
        facts["names"] = list(parameters_of(function))
        facts |= {"variadic": True} if function.signature.variadic else {}
    if facts.get("action") == "frees" and result.resolved != c.Builtin("void"):
        facts["deferred_result"] = 0
    return facts


def _types_without_rules(matches: Matches) -> list[c.Omission]:
    """The opaque types that functions take or give, and that have no `handle` block."""
    used = {
        struct_name(target_of(ctype))
        for function in matches.functions.values()
        for ctype in (function.signature.result, *parameters_of(function).values())
    }
    return [
        c.Omission(each.location, name, "no ownership rules; its pointers pass unless null")
        for name, each in matches.records.items()
        if each.fields is None and name in used and name not in matches.handles
    ]


def _unnamed(signature: c.Signature) -> tuple[str, ...]:
    types = signature.result, *(each.type for each in signature.parameters)
    return tuple(c.spell(each.resolved) for each in types)


def _one_per_line(table: dict[str, Any]) -> str:
    rows = (f'"{name}": {json.dumps(value)}' for name, value in table.items())
    return "{\n" + ",\n".join(rows) + "\n}"
