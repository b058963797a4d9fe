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
from pyllama.bindgen.checks.matching import (
    Matches,
    is_callback,
    parameters_of,
    struct_name,
    target_of,
)
from pyllama.bindgen.checks.ownership import named_by
from pyllama.bindgen.checks.pieces import (
    condition,
    define,
    enum_check,
    integer_range,
    item_of,
    lengths_by,
)
from pyllama.bindgen.checks.struct_code import Structs
from pyllama.bindgen.python_text import python_type

# An integer that follows a pointer and has such a name is the pointer's length.
_LENGTH_NAME = re.compile(r"(n|num)_.*|n|.*(len|length|size|count|bytes)(_max)?", re.IGNORECASE)
_CHARS = c.Builtin("char"), c.Builtin("char", const=True)
_USER_DATA_NAME = re.compile(r".*(user_?data|_ud|callback_data)", re.IGNORECASE)


class Body:
    """The code for one C function. `for_ctypes` adds the checks that CFFI makes by itself."""

    def __init__(
        self, matches: Matches, structs: Structs, function: c.Function, for_ctypes: bool
    ) -> None:
        self._matches, self._structs, self._for_ctypes = matches, structs, for_ctypes
        self._function, self._parameters = function, parameters_of(function)
        self._rules = matches.of_function[function.name]
        self._lengths = dict(self._paired_lengths()) | lengths_by(self._rules)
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
        return define("_body", arguments, [*lines, "return result"])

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
                is_opaque = self._matches.records[struct].fields is None
                if is_opaque or following not in (f"n_{name}", f"num_{name}"):
                    continue
            elif target == c.Builtin("char", const=True) and not _is_length_of(following, name):
                continue  # In `open(const char * path, size_t size)` the path is a C string.
            if integer_range(length):
                yield name, following
            elif count and integer_range(count) and following.lower().startswith(name.lower()):
                yield name, f"api.first({following})"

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
        yield from (condition(rule, names) for rule in early)
        for name in sorted(others, key=lambda name: self._lengths.get(name, "1") != "1"):
            yield from self._check_other(name, self._parameters[name], names.index(name))
        yield from (condition(rule, names) for rule in conditions if rule not in early)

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
        enum = enum_check(self._matches, ctype, with_count=False)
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
        if name in self.buffers and target and target_of(target) and not self._writes(name, target):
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

    def _writes(self, name: str, target: c.CType) -> bool:
        return not target.const and name not in named_by(self._rules, "reads")

    def _check_buffer(self, name: str, at: int, target: c.CType, count: str | None) -> str:
        writes = self._writes(name, target)
        kind, size = item_of(self._matches, target)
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
            listed = ", ".join(
                f"{place.removeprefix('result.')!r}: {count}"
                for place, count in self._lengths.items()
                if place.startswith("result.")
            )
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
                length = lengths_by(matches.of_function[whole])["result"]
                arrays.append(f"(lambda: {whole}({owner}), lambda result: {length})")
            yield f"result = _copy(result, {owner}, {', '.join(arrays)})"
        elif target == c.Builtin("char", const=True):
            if owner and not self._for_ctypes:
                yield f"result = _string(result, {owner})"
        elif target and python_type(target):
            self.unchecked.append("no rule gives the length of its result")


def _is_length_of(length: str, text: str) -> bool:
    return length.lower() in ("n", "len", "length") or text.lower() in length.lower()
