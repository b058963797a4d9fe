"""Derives each function's ownership rule from its signature and the tables in `handles.py`.

For example, `llama_init_from_model(struct llama_model * model, struct llama_context_params params)`
returns a `struct llama_context *`. Both structs are in `HANDLE_TYPES`, so argument 0 and the result
are handles. `NULLABLE` does not list the function, so the argument may not be null. The name has
`_init_`, which `MAKERS` matches, so the result is a new object. The rule is:

    {"names": ["model", "params"], "handles": [[0, "llama_model", false]],
     "result": "llama_context", "action": "makes"}

`_Rule` in `pyllama/checked/checks.py` explains each field.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from pyllama.bindgen import model as c
from pyllama.bindgen.handles import CLEARS, HANDLE_TYPES, MAKERS, MOVES, NULLABLE, HandleType
from pyllama.bindgen.python_text import parameter_names

_CTYPES_CHECKS = """

import json as _json

from pyllama.checked import reclaim as reclaim
from pyllama.checked import send as send
from pyllama.checked.checks import Checks as _Checks
from pyllama.checked.ctypes_pointers import CtypesPointers as _CtypesPointers

_types, _rules = _json.loads('''{rules}''')
_checks = _Checks(_CtypesPointers(), _types, dict(globals()).__getitem__)
globals().update({{name: _checks.wrap(name, **rule) for name, rule in _rules.items()}})
bare = _checks.bare
"""


def emit_rules(api: c.Api) -> str:
    """The types and the functions' rules as JSON, which loads faster than Python compiles."""
    types, names = _checked_types(api), {each.name for each in api.all(c.Function)}
    facts = {
        name: {
            "shared": kind.sharing == "shared",
            "freed_by": next(filter(names.__contains__, kind.freed_by.split()), None),
            "keeps": kind.keeps.split(),
            "freed_with_kept": kind.freed_with_kept,
            "internal": kind.internal,
        }
        for name, kind in types.items()
    }
    deriver = _Deriver(api, types)
    rules = {each.name: rule for each in api.all(c.Function) if (rule := deriver.rule(each))}
    tables = (
        ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in table.items())
        for table in (facts, rules)
    )
    return "[{{\n{}\n}}, {{\n{}\n}}]".format(*tables)


def emit_ctypes_checks(api: c.Api) -> str:
    """The code to append to a ctypes module, which replaces its functions by checked ones."""
    return _CTYPES_CHECKS.format(rules=emit_rules(api))


def unchecked_types(api: c.Api) -> tuple[c.Omission, ...]:
    """The opaque types that functions take or give, and for which the table has no rules."""
    checked = _checked_types(api)
    used = {_struct(ctype) for each in api.all(c.Function) for ctype in _types_in(each.signature)}
    return tuple(
        c.Omission(each.location, each.name, "no ownership rules; its pointers pass unchecked")
        for each in api.all(c.Record)
        if each.fields is None and each.name in used and each.name not in checked
    )


def _checked_types(api: c.Api) -> dict[str, HandleType]:
    """The table's types that this llama.cpp has, and frees in a way that the table knows."""
    names = {each.name for each in api.declarations}
    return {
        name: kind
        for name, kind in HANDLE_TYPES.items()
        if name in names and (kind.sharing == "part" or names & set(kind.freed_by.split()))
    }


def _types_in(signature: c.Signature) -> list[c.CType]:
    return [signature.result, *(each.type for each in signature.parameters)]


def _target(ctype: c.CType | None) -> c.CType | None:
    """The type that `ctype` points to, or None if it is not a pointer."""
    resolved = ctype and ctype.resolved
    return resolved.target.resolved if isinstance(resolved, c.Pointer) else None


def _struct(ctype: c.CType | None) -> str | None:
    """The name of the struct that `ctype` points to, or None if it points to no struct."""
    target = _target(ctype)
    return target.name if isinstance(target, c.Tag) and target.kind == "struct" else None


class _Deriver:
    def __init__(self, api: c.Api, types: dict[str, HandleType]) -> None:
        self._types = types
        self._records = {each.name: each for each in api.all(c.Record)}

    def rule(self, function: c.Function) -> dict[str, Any]:
        """The function's rule, which is empty if the function has nothing to do with handles."""
        name, signature = function.name, function.signature
        names = parameter_names(signature)
        types = [each.type for each in signature.parameters]
        handles = tuple(
            (at, kind, _is_nullable(name, at, kind))
            for at, ctype in enumerate(types)
            if (kind := self._handle(ctype))
        )
        is_maker = bool(re.search(MAKERS, name))
        outputs = tuple(self._outputs(signature, names, is_maker))
        # A pointer to handles is an array, unless its name starts with `out`. Its length is the
        # next parameter whose name starts with `n_`.
        arrays = tuple(
            (at, kind, count)
            for at, ctype in enumerate(types)
            if (kind := self._handle(_target(ctype))) and not names[at].startswith("out")
            for count in [i for i in range(at, len(names)) if names[i].startswith("n_")][:1]
        )
        result = self._handle(signature.result)
        if not (handles or arrays or outputs or result):
            return {}
        action = MOVES.get(name)
        if handles and name in self._types[handles[0][1]].freed_by.split():
            action = "frees"
        elif result and not action:
            is_owned = self._types[result].freed_by and not _is_const(signature.result)
            action = "makes" if is_owned and is_maker else "shows"
        rule = {
            "names": tuple(names),
            "handles": handles,
            "arrays": arrays,
            "outputs": outputs,
            "callbacks": tuple(
                at for at, ctype in enumerate(types) if isinstance(_target(ctype), c.Signature)
            ),
            "clears": tuple(at for at, kind, _ in handles if CLEARS.get(name) == kind),
            "result": result,
            "action": action,
        }
        return {key: value for key, value in rule.items() if value or key == "names"}

    def _handle(self, ctype: c.CType | None) -> str | None:
        """The handle type that `ctype` points to, or None if `ctype` is not a handle."""
        return name if (name := _struct(ctype)) in self._types else None

    def _outputs(
        self, signature: c.Signature, names: list[str], is_maker: bool
    ) -> Iterator[tuple[int | None, str | None, str]]:
        """The places, other than the result itself, where the function leaves a new handle.

        Yields the argument's position (None for the result), the field, and the handle's type.
        """
        for field in self._fields(signature.result) if is_maker else ():
            if (kind := self._handle(field.type)) and not self._types[kind].internal:
                yield None, field.name, kind
        for at, parameter in enumerate(signature.parameters):
            if names[at].startswith("out") and (kind := self._handle(_target(parameter.type))):
                yield at, None, kind
            for field in self._fields(parameter.type):
                if kind := self._handle(_target(field.type)):
                    yield at, field.name, kind

    def _fields(self, ctype: c.CType) -> list[c.Field]:
        match ctype.resolved:
            case c.Tag("struct", name):
                return self._records[name].members
        return []


def _is_const(pointer: c.CType) -> bool:
    target = _target(pointer)
    return target is not None and target.const


def _is_nullable(function: str, position: int, kind: str) -> bool:
    spellings = function, f"{function}:{position}"
    patterns = [pattern for pattern, nullable in NULLABLE.items() if nullable == kind]
    return any(re.fullmatch(pattern, each) for pattern in patterns for each in spellings)
