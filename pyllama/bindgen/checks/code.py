"""Writes the Python function that checks a C function's arguments, calls it, and wraps its result.

For `int32_t llama_token_to_piece(vocab, llama_token token, char * buf, int32_t length, ...)`, the
signature pairs `buf` with `length`, and a rule bounds `token`. In outline, the code is:

    def _body(vocab, token, buf, length, lstrip, special):
        buf = _buf(buf, length)
        if not (0 <= token < llama_vocab_n_tokens(vocab)): _refuse(f"token is {token}...", vocab)
        return _c(vocab, token, buf, length, lstrip, special)

It runs while the handles are borrowed, so it can ask C about them. `pyllama/checked/bodies.py`
supplies the names that start with an underscore, such as `_buf`, which checks that one buffer.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from pyllama.bindgen import model as c
from pyllama.bindgen import scalars
from pyllama.bindgen.checks.matching import (
    Matches,
    fields_of,
    is_callback,
    parameters_of,
    struct_name,
    target_of,
)
from pyllama.bindgen.checks.ownership import named_by
from pyllama.bindgen.checks.syntax import Rule
from pyllama.bindgen.python_text import python_type

# An integer that follows a pointer and has such a name is the pointer's length.
_LENGTH_NAME = re.compile(r"(n|num)_.*|n|.*(len|length|size|count|bytes)(_max)?", re.IGNORECASE)
_CHARS = c.Builtin("char"), c.Builtin("char", const=True)
_USER_DATA_NAME = re.compile(r".*(user_?data|_ud|callback_data)", re.IGNORECASE)


def integer_range(ctype: c.CType) -> tuple[int, int] | None:
    """The least and the greatest value of an integer type, or None for any other type."""
    if python_type(ctype) != "int":
        return None
    if not isinstance(resolved := ctype.resolved, c.Builtin):
        return -(2**31), 2**32 - 1  # An enum is signed or not, as its values require.
    name = resolved.name
    count = 256 ** scalars.size_and_alignment(name)[0]
    return (0, count - 1) if scalars.is_unsigned(name) else (-count // 2, count // 2 - 1)


def _enum_check(matches: Matches, ctype: c.CType, with_count: bool) -> tuple[str, str] | None:
    """The source of the set of an enum's values, and its name. Flags are left alone."""
    if not (isinstance(tag := ctype.resolved, c.Tag) and tag.kind == "enum"):
        return None
    members = matches.enums[tag.name].members
    numbers = (m.value for m in members if with_count or not m.name.endswith("_COUNT"))
    values = {value for value in numbers if isinstance(value, int)}
    is_flags = len(values - {0}) > 2 and all(value.bit_count() <= 1 for value in values)
    return None if is_flags or not values else (f"{{{str(sorted(values))[1:-1]}}}", tag.name)


def _item(matches: Matches, target: c.CType) -> tuple[str, int]:
    """The kind and the size of what a pointer points to. `checked/buffers.py` lists the kinds."""
    match target:
        case c.Builtin("void" | "FILE"):
            return "void", 1
        case c.Builtin(name) if name in scalars.CTYPES_NAMES:
            size = scalars.size_and_alignment(name)[0]
            if name in scalars.FLOATING or size == 1:
                return "float" if size > 1 else "byte", size
            return "unsigned" if scalars.is_unsigned(name) else "signed", size
        case c.Tag("enum"):
            return "signed", scalars.size_and_alignment("int")[0]
        case c.Tag(name=name) if name in matches.records:
            return "struct", matches.records[name].size or 1
        case c.Array(item, length):
            return "struct", _item(matches, item.resolved)[1] * length
    return "pointer", scalars.POINTER_SIZE


def _is_array(matches: Matches, target: c.CType | None) -> bool:
    """Whether a field that points to this type is likely to point to several."""
    is_number = bool(target and python_type(target) in ("int", "float"))
    return is_number or bool(target_of(target) and not matches.handle_of(target))


def _lengths(rules: list[Rule]) -> dict[str, str]:
    return {name: rule.expression for rule in rules if rule.verb == "length" for name in rule.names}


def _condition(rule: Rule, variables: list[str]) -> str:
    """The statement for a `require` or a `check`. A bare pointer that it mentions waives it."""
    mentioned = [name for name in variables if name in rule.mentions]
    if rule.verb == "check":
        return f"if _why := ({rule.expression}): _refuse(_why, {', '.join(mentioned)})"
    values = ", ".join(f"{name}={name}" for name in mentioned)
    message = rule.message or f"_describe({rule.expression!r}, {values})"
    return f"if not ({rule.expression}): _refuse({message}, {', '.join(mentioned)})"


def _define(name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n ".join([f"def {name}({', '.join(parameters)}):", *lines])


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
                self.code[function] = _define(function, ["_it", "_held", "_at"], lines)
        return function if self.code[function] else None

    def checker_of_items(self, pointer: c.CType | None) -> str | None:
        """The same behind a pointer. That is often an output, so the struct must have a block."""
        name = struct_name(target_of(pointer))
        return self.checker(name) if name in self._matches.of_struct else None

    def _lines(self, name: str) -> Iterator[str]:
        matches, rules = self._matches, self._matches.of_struct.get(name, [])
        fields, lengths = fields_of(matches.records[name]), _lengths(rules)
        mentioned = sorted({word for rule in rules for word in rule.mentions} & fields.keys())
        yield from (f"{field} = _it.{field}" for field in mentioned)
        for field, ctype in fields.items():
            value, target = f"_get(_it, {field!r})", target_of(ctype)
            enum = _enum_check(matches, ctype, with_count=True)  # A field has that for "unset".
            if enum and field not in named_by(rules, "allow"):
                yield f"_enum({value}, {enum[0]}, {enum[1]!r}, {field!r})"
            if target and field in lengths:
                nullable, size = field in named_by(rules, "nullable"), _item(matches, target)[1]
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
                size = _item(matches, target_of(fields[field]) or c.Builtin("void"))[1]
                items = f"_until(_it, {field!r}, {size}, lambda item: {rule.expression})"
                inner = self.checker_of_items(fields[field])
                yield f"for _each in {items}: {inner}(_each, _held, _at)" if inner else items
            if rule.verb == "require":
                yield _condition(rule, mentioned)


class Body:
    """The code for one C function. `for_ctypes` adds the checks that CFFI makes by itself."""

    def __init__(
        self, matches: Matches, structs: Structs, function: c.Function, for_ctypes: bool
    ) -> None:
        self._matches, self._structs, self._for_ctypes = matches, structs, for_ctypes
        self._function, self._parameters = function, parameters_of(function)
        self._rules = matches.of_function[function.name]
        self._lengths = dict(self._paired_lengths()) | _lengths(self._rules)
        self.buffers: dict[str, list[Any]] = {}
        """For each buffer, its position and the arguments of its `pyllama.checked` `Buffer`."""
        self.holds_handles = False
        """Whether arrays or structs among the arguments have handles in them."""
        self.unchecked: list[str] = []
        """What neither the signature nor a rule bounds."""
        self._checks = list(self._check_arguments())

    def code(self, has_effects: bool) -> str | None:
        """None if it would do no more than call C. With `has_effects` it calls `_record`."""
        rules = self._rules
        arguments = [*self._parameters, *["*_rest"] * self._function.signature.variadic]
        listed = ", ".join(arguments)
        for_c = ", ".join(self._for_c(name) for name in arguments)
        plain = f"_record(_held, {for_c})" if has_effects else f"_c({for_c})"
        call = next((rule.expression for rule in rules if rule.verb == "call"), plain)
        lines = [
            *self._checks,
            *(f"_overwrite({name})" for name in sorted(named_by(rules, "overwrites"))),
            f"result = {call}" if "result" not in arguments else f"return {call}",
            *(rule.expression for rule in rules if rule.verb == "after"),
            *self._wrap_result(listed),
        ]
        if len(lines) == 1 and not has_effects and call == plain:
            return None
        if has_effects or any("_held" in line for line in lines):
            lines.insert(0, "_held = []")
        return _define("_body", arguments, [*lines, "return result"])

    def _for_c(self, name: str) -> str:
        """A struct may be a stand-in, which the checks need and C cannot take."""
        return f"_plain({name})" if struct_name(self._parameters.get(name)) else name

    def _paired_lengths(self) -> Iterator[tuple[str, str]]:
        """The lengths that the parameters' names give away, as in `char * buf, size_t buf_size`."""
        for name, following in itertools.pairwise(self._parameters):
            ctype, length = self._parameters[name], self._parameters[following]
            target, count = target_of(ctype), target_of(length)
            if not target or is_callback(ctype) or self._matches.handle_of(ctype):
                continue
            if self._is_user_data(name) or not _LENGTH_NAME.fullmatch(following):
                continue
            if struct := struct_name(target):
                # In `get_rows(struct tensor * a, int n_rows)` the pointer is to a single object.
                if following not in (f"n_{name}", f"num_{name}") or not self._size_of(struct):
                    continue
            elif target == c.Builtin("char", const=True) and not _is_length_of(following, name):
                continue  # In `open(const char * path, size_t size)` the path is a C string.
            if integer_range(length):
                yield name, following
            elif count and integer_range(count) and following.lower().startswith(name.lower()):
                yield name, f"api.first({following})"

    def _size_of(self, struct: str) -> int:
        return self._matches.records[struct].size

    def _is_user_data(self, name: str) -> bool:
        if target_of(self._parameters[name]) != c.Builtin("void"):
            return False
        has_callback = any(map(is_callback, self._parameters.values()))
        return has_callback or bool(_USER_DATA_NAME.fullmatch(name))

    def _check_arguments(self) -> Iterator[str]:
        """Numbers come first, and buffers with a fixed length next, since lengths read them."""
        for name, ctype in self._parameters.items():
            yield from self._check_number(name, ctype)
        conditions = [rule for rule in self._rules if rule.verb in ("require", "check")]
        names = list(self._parameters)
        others = [name for name, ctype in self._parameters.items() if not python_type(ctype)]
        others = [name for name in others if not self._is_handle_pointer(name)]
        # A condition on numbers and handles alone may be what makes a length safe to compute.
        early = [rule for rule in conditions if rule.mentions.isdisjoint(others)]
        yield from (_condition(rule, names) for rule in early)
        for name in sorted(others, key=lambda name: self._lengths.get(name, "1") != "1"):
            yield from self._check_other(name, self._parameters[name], names.index(name))
        yield from (_condition(rule, names) for rule in conditions if rule not in early)

        bounded = named_by(self._rules, "allow").union(*(rule.mentions for rule in conditions))
        bounded = bounded.union(*(rule.mentions for rule in self._rules if rule.verb == "call"))
        for name, ctype in self._parameters.items():
            if isinstance(ctype, c.Pointer) and ctype.target.const:
                ctype = ctype.target
            is_ranged = isinstance(ctype, c.Alias) and ctype.name in self._matches.ranged
            if is_ranged and name not in bounded:
                self.unchecked.append(f"no rule bounds {name}, of the type {c.spell(ctype)}")

    def _is_handle_pointer(self, name: str) -> bool:
        ctype = self._parameters[name]
        return bool(target_of(ctype) and self._matches.handle_of(ctype))

    def _check_number(self, name: str, ctype: c.CType) -> Iterator[str]:
        enum = _enum_check(self._matches, ctype, with_count=False)
        unless_plain = f"if {name}.__class__ is not _int or"
        if enum and name not in named_by(self._rules, "allow"):
            checked = f"_enum({name}, {enum[0]}, {enum[1]!r}, {name!r})"
            yield f"{unless_plain} {name} not in {enum[0]}: {name} = {checked}"
        elif self._for_ctypes and (bounds := integer_range(ctype)):
            checked = f"_integer({name}, {bounds[0]}, {bounds[1]}, {name!r})"
            yield f"{unless_plain} not {bounds[0]} <= {name} <= {bounds[1]}: {name} = {checked}"

    def _check_other(self, name: str, ctype: c.CType, at: int) -> Iterator[str]:
        """The checks for a callback, a struct, or a pointer that is no handle."""
        target = target_of(ctype)
        nullable = name in named_by(self._rules, "nullable")
        count, checker = self._lengths.get(name), None
        if is_callback(ctype):
            yield f"{name} = _callback({name}, {at})"
        elif not target:
            yield f"{name} = _struct({name}, {at})"
            checker = self._structs.checker(struct_name(ctype))
        elif count is None and target == c.Builtin("void"):  # As often as not it is no buffer.
            if not self._is_user_data(name) and name not in named_by(self._rules, "allow"):
                self.unchecked.append(f"no rule gives the length of {name}")
        elif count is None and (struct_name(target) or target == c.Builtin("FILE")):
            checker = self._structs.checker_of_items(ctype)
            if checker:
                yield self._check_buffer(name, at, target, None)
            elif not nullable:
                yield f"if not {name}: _null({name}, {name!r})"
        else:
            yield self._check_buffer(name, at, target, count)
            checker = self._structs.checker_of_items(ctype)

        items = f"_items({name}, {count or 1})" if target else f"[{name}]"
        if checker:
            self.holds_handles |= struct_name(target or ctype) in self._structs.with_handles
            yield f"for _each in () if _is_bare({name}) else {items}: {checker}(_each, _held, {at})"
        if name in self.buffers and not self.buffers[name][3] and target_of(target):
            yield from self._check_pointer_items(name, items, target, at)

    def _check_pointer_items(
        self, name: str, items: str, pointer: c.CType | None, at: int
    ) -> Iterator[str]:
        """C reads this array of pointers, so none may be null, and each is checked in its turn."""
        lines = [f"if api.null(_each): _null({name}, 'an item of {name}')"]
        if kind := self._matches.handle_of(pointer):
            self.holds_handles = True
            lines.append(f"_held.append(({at}, {kind!r}, _each))")
        elif checker := self._structs.checker_of_items(pointer):
            self.holds_handles |= struct_name(target_of(pointer)) in self._structs.with_handles
            lines.append(f"{checker}(_each[0], _held, {at})")
        yield from (f"for _each in {items}:", *(f" {line}" for line in lines))

    def _check_buffer(self, name: str, at: int, target: c.CType, count: str | None) -> str:
        writes = not target.const and name not in named_by(self._rules, "reads")
        kind, size = _item(self._matches, target)
        nullable = name in named_by(self._rules, "nullable")
        self.buffers[name] = [at, kind, size, writes, nullable, count]
        if count is None and not writes and target.resolved in _CHARS:
            return f"if {name}.__class__ is not _bytes: {name} = _{name}.string({name})"
        is_single = kind == "struct" or self._matches.handle_of(target)
        if count is None and not is_single and name not in named_by(self._rules, "allow"):
            self.unchecked.append(f"no rule gives the length of {name}")
        return f"{name} = _{name}({name}, {count or 1})"

    def _wrap_result(self, arguments: str) -> Iterator[str]:
        matches, result = self._matches, self._function.signature.result
        target, handle = target_of(result), matches.handle_of(result)
        owner = next(filter(self._is_handle_pointer, self._parameters), None)
        if handle and not target and self._function.name in matches.handles[handle].made_by:
            places = {k[7:]: v for k, v in self._lengths.items() if k.startswith("result.")}
            listed = ", ".join(f"{place!r}: {count}" for place, count in places.items())
            yield f"result = _own(result, {handle!r}, {{{listed}}})"
        elif struct_name(result):
            if kept := sorted(named_by(self._rules, "keeps")):
                yield f"result = _borrow(result, {', '.join(kept)})"
            elif not self._for_ctypes and any(map(target_of, matches.field_types(result).values())):
                yield "_track(result)"
        elif "result" in self._lengths:
            # Each is the call that gives an array, and a function for the length of its result.
            arrays = [f"(lambda: _c({arguments}), lambda result: {self._lengths['result']})"]
            for whole in (rule.expression for rule in self._rules if rule.verb == "within"):
                length = _lengths(matches.of_function[whole])["result"]
                arrays.append(f"(lambda: {whole}({owner}), lambda result: {length})")
            yield f"result = _copy(result, {owner}, {', '.join(arrays)})"
        elif target == c.Builtin("char", const=True):
            if owner and not self._for_ctypes:
                yield f"result = _string(result, {owner})"
        elif target and python_type(target):
            self.unchecked.append("no rule gives the length of its result")


def _is_length_of(length: str, text: str) -> bool:
    return length.lower() in ("n", "len", "length") or text.lower() in length.lower()
