"""Writes the Python function that checks a struct's fields. For example, the rules

    struct llama_token_data_array
        length data = size

become, in outline:

    def _check_llama_token_data_array(_it, _held, _at):
        size = _it.size
        _field(_it, "data", size, 12, False)    # each item has 12 bytes, and null is refused

It appends the handles in the struct to `_held`, with `_at`, the position of the argument.
"""

from collections.abc import Iterator

from pyllama.bindgen import model as c
from pyllama.bindgen.checks.matching import (
    Matches,
    fields_of,
    struct_name,
    target_of,
)
from pyllama.bindgen.checks.ownership import named_by
from pyllama.bindgen.checks.pieces import condition, define, enum_check, item_of, lengths_by
from pyllama.bindgen.python_text import python_type


def _is_array(matches: Matches, target: c.CType | None) -> bool:
    """Whether a field that points to this type is likely to point to several."""
    is_number = bool(target and python_type(target) in ("int", "float"))
    return is_number or bool(target_of(target) and not matches.handle_of(target))


class Structs:
    """Writes a function for each struct, which checks its fields and lists the handles in them."""

    def __init__(self, matches: Matches, for_ctypes: bool) -> None:
        self._matches, self._for_ctypes = matches, for_ctypes
        self.code: dict[str, str] = {}
        self.with_handles: set[str] = set()
        self.unchecked: list[c.Omission] = []
        """The fields that point to numbers or pointers, and have no rule for their length."""

    def checker(self, name: str | None) -> str | None:
        """The name of the function for this struct, or None if it has nothing to check."""
        if name is None or name in self._matches.handles:
            return None
        if (function := f"_check_{name}") not in self.code:
            self.code[function] = ""  # A struct may point to its own type.
            if lines := list(self._lines(name)):
                self.code[function] = define(function, ["_it", "_held", "_at"], lines)
        return function if self.code[function] else None

    def checker_of_items(self, pointer: c.CType | None) -> str | None:
        """The same behind a pointer. That is often an output, so the struct must have a block."""
        name = struct_name(target_of(pointer))
        return self.checker(name) if name in self._matches.of_struct else None

    def _lines(self, name: str) -> Iterator[str]:
        matches, rules = self._matches, self._matches.of_struct.get(name, [])
        fields, lengths = fields_of(matches.records[name]), lengths_by(rules)
        mentioned = sorted({word for rule in rules for word in rule.mentions} & fields.keys())
        yield from (f"{field} = _it.{field}" for field in mentioned)
        for field, ctype in fields.items():
            value, target = f"_get(_it, {field!r})", target_of(ctype)
            enum = enum_check(matches, ctype, with_count=True)  # A field has that for "unset".
            if enum and field not in named_by(rules, "allow"):
                yield f"_enum({value}, {enum[0]}, {enum[1]!r}, {field!r})"
            if target and field in lengths:
                nullable, size = field in named_by(rules, "nullable"), item_of(matches, target)[1]
                yield f"_field(_it, {field!r}, {lengths[field]}, {size}, {nullable})"
            elif target == c.Builtin("char", const=True) and not self._for_ctypes:
                yield f"_string_field(_it, {field!r})"
            elif _is_array(matches, target) and field not in named_by(rules, "allow", "until"):
                reason = f"no rule gives the length of its field {field}"
                self.unchecked.append(c.Omission(matches.records[name].location, name, reason))
            if kind := target and matches.handle_of(ctype):
                self.with_handles.add(name)
                yield f"if {value}: _held.append((_at, {kind!r}, {value}))"
            elif inner := self.checker(struct_name(ctype)):
                yield f"{inner}({value}, _held, _at)"
            elif field not in named_by(rules, "until") and (inner := self.checker_of_items(ctype)):
                items = f"_items({value}, {lengths.get(field, 1)})"
                yield f"for _each in {items}: {inner}(_each, _held, _at)"
            if struct_name(target or ctype) in self.with_handles:
                self.with_handles.add(name)
        for rule in rules:
            for field in rule.names if rule.verb == "until" else ():
                size = item_of(matches, target_of(fields[field]) or c.Builtin("void"))[1]
                items = f"_until(_it, {field!r}, {size}, lambda item: {rule.expression})"
                inner = self.checker_of_items(fields[field])
                yield f"for _each in {items}: {inner}(_each, _held, _at)" if inner else items
            if rule.verb == "require":
                yield condition(rule, mentioned)
