"""Writes a Python module that binds a library with the standard library alone.

The module starts with `templates/ctypes.txt`, and has each declaration after that, in the headers'
order. For example, `uint32_t llama_n_ctx(const struct llama_context * ctx);` becomes:

    @_function(_lib_llama, "llama_n_ctx", c_uint32, ctx=llama_context_p)
    def llama_n_ctx(ctx: _Pointer[llama_context] | None) -> int:

The `def` has only a docstring, and is there for editors and type checkers. At run time `_function`
replaces it by the C function.
"""

import re
from collections.abc import Iterator
from importlib.resources import files
from string import Template
from textwrap import fill, indent

from pyllama._support.system import shared_libraries
from pyllama.bindgen import model as c
from pyllama.bindgen.ctypes_annotations import Annotations, scalar_pointer_aliases
from pyllama.bindgen.exports import run_time_name
from pyllama.bindgen.library import Binding
from pyllama.bindgen.python_text import (
    TypeNames,
    commented,
    describe,
    docstring,
    identifier,
    parameter_names,
    repeats_tag,
    simple_pointer,
)
from pyllama.bindgen.scalars import CTYPES_NAMES, FLOATING

_INDENT = "    "
_BASES = {"struct": "_Structure", "union": "_Union"}
_IMPORTS = {"CFUNCTYPE", "POINTER", "Structure", "Union", "c_char_p", "c_void_p", "c_wchar_p"}
# A larger record travels in memory on every ABI, so that what it holds does not matter.
_LARGEST_IN_REGISTERS = 32


def callable_by_ctypes(api: c.Api) -> c.Api:
    """`api` less the functions that pass a small union with floats in it by value.

    ctypes calls through libffi, which knows no unions and may put one into the wrong registers.
    """
    records = {each.name: each for each in api.all(c.Record)}

    def record_of(ctype: c.CType) -> c.Record | None:
        match ctype.resolved:
            case c.Tag("struct" | "union", name):
                return records[name]
            case c.Inline(record):
                return record
        return None

    def has_float_in_union(ctype: c.CType, in_union: bool = False) -> bool:
        if record := record_of(ctype):
            in_union |= record.kind == "union"
            return any(has_float_in_union(each.type, in_union) for each in record.fields or ())
        match ctype.resolved:
            case c.Array(item):
                return has_float_in_union(item, in_union)
            case c.Builtin(name):
                return in_union and name in FLOATING
        return False

    def by_value(signature: c.Signature) -> Iterator[c.CType]:
        for ctype in (signature.result, *(each.type for each in signature.parameters)):
            if (record := record_of(ctype)) and record.size <= _LARGEST_IN_REGISTERS:
                yield ctype

    unsafe = [f for f in api.all(c.Function) if any(map(has_float_in_union, by_value(f.signature)))]
    return api.without(unsafe, "ctypes cannot pass a small union of floats by value")


def emit_ctypes(binding: Binding) -> str:
    module = _Module(binding)
    for declaration in binding.api.declarations:
        module.declare(declaration)
    imports = ", ".join(sorted(_IMPORTS | set(CTYPES_NAMES.values()))) + ","
    head = Template(files("pyllama.bindgen").joinpath("templates/ctypes.txt").read_text("utf-8"))
    preamble = head.substitute(
        title=f"{binding.name} {binding.version}".strip(),
        name=binding.name,
        header=binding.api.headers[0],
        variable=_word(binding.name).upper() + "_LIB_DIR",
        imports=fill(imports, 100, initial_indent=_INDENT, subsequent_indent=_INDENT),
        scalar_pointers=indent("\n".join(scalar_pointer_aliases()), _INDENT),
        loads="\n".join(_load_statements(binding)),
    )
    omitted = [f"# Not bound: {each}" for each in binding.api.omissions]
    return "\n".join([preamble, *module.lines, "", *omitted]) + "\n"


def _load_statements(binding: Binding) -> Iterator[str]:
    for name, path in binding.libraries.items():
        # Where the version is checked afterwards, a file of any version may be tried.
        others = shared_libraries.library_patterns(name) if binding.versions else ()
        folder = str(path.parent) if path.is_absolute() else ""
        arguments = folder, *dict.fromkeys([run_time_name(path), *others])
        yield f"{_library_variable(name)} = _load{arguments!r}"
    if plugin := binding.plugin:
        yield f"\n\n{plugin.code}\n"
        arguments_text = f"{_library_variable(plugin.host)}, {plugin.subfolder!r}"
        yield f"{_library_variable(plugin.name)} = _load_plugin({arguments_text})"
    if binding.versions:
        homes = (f"{f}={_library_variable(binding.exports[f])}" for f in binding.versions)
        yield _wrapped("_check_version(", [repr(binding.versions), *homes], ")")


def _word(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _library_variable(library: str) -> str:
    return f"_lib_{_word(library)}"


def _wrapped(opening: str, items: list[str], closing: str) -> str:
    """Lines of about 100 characters, broken only between items."""
    lines = [opening]
    for position, item in enumerate(items, start=1):
        if len(lines[-1] + item) > 98:
            lines[-1:] = [lines[-1].rstrip(), _INDENT * 2]
        lines[-1] += item + ", " * (position < len(items))
    return "\n".join(lines) + closing


def _typed_as(for_checkers: list[str], at_run_time: list[str]) -> list[str]:
    """Define a type twice. A checker takes `x = POINTER(y)` for a variable, and not for a type."""
    branches = (indent("\n".join(lines), _INDENT) for lines in (for_checkers, at_run_time))
    return ["if TYPE_CHECKING:", "\nelse:\n".join(branches)]


class _Module:
    """Collects the lines of the module, one declaration at a time."""

    def __init__(self, binding: Binding) -> None:
        self.lines: list[str] = []
        self._exports = binding.exports
        self._name = TypeNames(binding.api)
        self._annotations = Annotations(binding.api)
        self._records = {each.name: each for each in binding.api.all(c.Record)}
        self._c_names = {each.name for each in binding.api.declarations}
        self._c_names |= {each.name for enum in binding.api.all(c.Enum) for each in enum.members}
        self._classes: set[str] = set()
        self._pointers: set[str] = set()

    def declare(self, declaration: c.Declaration) -> None:
        # `_type` appends a class or a pointer type to `self.lines` the first time that it is used.
        # So each case collects its own lines first, and they are appended after those at the end.
        name = declaration.name
        match declaration:
            case c.Constant():
                lines = self._constant(declaration)
            case c.Enum(members=members):
                kind = "c_uint" if declaration.is_unsigned else "c_int"
                lines = [
                    "",
                    *commented(f"{self._name(declaration)} = {kind}", describe(declaration)),
                ]
                lines += [line for member in members for line in self._constant(member)] + [""]
            case c.Record():
                lines = self._record(declaration, self._name(declaration))
            case c.Function():
                lines = self._function(declaration)
            case c.Typedef(
                type=c.Pointer(c.Signature() as signature) | (c.Signature() as signature)
            ):
                lines = self._callback(name, signature, declaration)
            case c.Typedef(type=ctype) if not repeats_tag(declaration):
                value = self._type(ctype)
                lines = commented(f"{identifier(name)} = {value}", describe(declaration))
                if not value.isidentifier() or value == "None":
                    alias = f"{identifier(name)} = {self._annotations.ctypes_class(ctype)}"
                    lines = _typed_as([alias], lines)
            case _:
                lines = []
        self.lines += lines[1:] if lines[:1] == self.lines[-1:] == [""] else lines

    def _constant(self, constant: c.Constant) -> list[str]:
        match constant.value:
            case c.Address(ctype, number):
                text = f"_ctypes.cast({number}, {self._type(ctype)})"
            case int(number) if number > 0xFFFF:
                text = f"{number:#x}"
            case value:
                text = repr(value)
        return commented(f"{identifier(constant.name)} = {text}", describe(constant))

    def _prototype(self, signature: c.Signature, function: str = "") -> list[str]:
        named = zip(parameter_names(signature), signature.parameters, strict=True)
        flags = ["True"] if function and signature.variadic else []
        result = self._type(signature.result)
        listed = [f"{name}={self._parameter(each.type, function, name)}" for name, each in named]
        return [result, *flags, *listed]

    def _parameter(self, ctype: c.CType, function: str, parameter: str) -> str:
        """A callback that has no typedef gets a class all the same, as `sqlite3_exec_callback`.

        A caller needs a class to wrap a function in, and a plain `CFUNCTYPE` would refuse `None`.
        """
        match ctype:
            case c.Pointer(c.Signature() as signature) if function:
                name = f"{function}_{parameter}"
                while name in self._c_names:
                    name += "_"
                lines = self._callback(name, signature)
                self.lines += lines
                return name
        return self._type(ctype)

    def _function(self, function: c.Function) -> list[str]:
        name, signature, hint = function.name, function.signature, function.deprecated
        prototype = self._prototype(signature, name)
        parameters = self._annotations.parameters(signature)
        result = self._annotations.result_type(signature.result)
        return [
            "",
            _wrapped(
                "@_function(",
                [_library_variable(self._exports[name]), f'"{name}"', *prototype],
                ")",
            ),
            *([] if hint is None else [f"@_deprecated({hint!r})"]),
            _wrapped(f"def {identifier(name)}(", parameters, f") -> {result}:"),
            *docstring(describe(function, c.spell(signature, name)), _INDENT),
            "",
        ]

    def _callback(
        self, c_name: str, signature: c.Signature, typedef: c.Declaration | None = None
    ) -> list[str]:
        name, doc = identifier(c_name), c.spell(signature, c_name)
        doc = describe(typedef, doc) if typedef else doc
        base = self._annotations.callback_base(signature)
        arguments = [f'"{c_name}"', docstring(doc)[0], *self._prototype(signature)]
        made = _wrapped(f"{name} = _callback(", arguments, ")")
        return ["", *_typed_as([f"class {name}({base}):", *docstring(doc, _INDENT)], [made]), ""]

    def _class(self, record: c.Record, name: str) -> list[str]:
        self._classes.add(name)
        base = "_Opaque" if record.fields is None else _BASES[record.kind]
        # With no __dict__, assigning to a misspelt field raises.
        body = [*docstring(describe(record), _INDENT), f"{_INDENT}__slots__ = ()"]
        if members := self._annotations.members(record):
            body += [f"{_INDENT}if TYPE_CHECKING:", *(_INDENT * 2 + line for line in members)]
        return ["", f"class {name}({base}):", *body]

    def _record(self, record: c.Record, name: str) -> list[str]:
        if record.fields is None:
            return [] if name in self._classes else [*self._class(record, name), ""]
        rows, anonymous = [], []
        for index, field in enumerate(record.fields):
            label = field.name or f"_member{index}"
            anonymous += [] if field.name else [label]
            kind = self._type(field.type, inline_name=f"_{name}_{label}")
            rows.append((f'("{label}", {kind}),', field.comment))
        # If the struct was mentioned before its definition, or points to itself, then its class is
        # written already. The fields are then assigned to the class from outside. So they are if a
        # type's name starts with two underscores, which Python would change inside a class.
        if name not in self._classes and any(re.search(r"\b__", row) for row, _ in rows):
            self.lines += self._class(record, name)
        if name in self._classes:
            lines, owner, margin = [""], f"{name}.", ""
        else:
            lines, owner, margin = self._class(record, name), _INDENT, _INDENT
        if anonymous:
            lines.append(f"{owner}_anonymous_ = {anonymous}")
        lines.append(f"{owner}_fields_ = [")
        lines += [line for row in rows for line in commented(*row, margin + _INDENT)]
        return [*lines, f"{margin}]", ""]

    def _pointer_to(self, name: str) -> str:
        """The pointer type for `name`. A record's is defined once, as `name_p`, to load faster."""
        short = f"{name}_p"
        if name not in self._classes or short in self._c_names:
            return f"POINTER({name})"
        if short not in self._pointers:
            self._pointers.add(short)
            self.lines += _typed_as([f"{short} = _Pointer[{name}]"], [f"{short} = POINTER({name})"])
        return short

    def _type(self, ctype: c.CType, inline_name: str = "") -> str:
        """The ctypes expression for `ctype`. A nameless struct's class is called `inline_name`."""
        match ctype:
            case c.Builtin(name):
                return CTYPES_NAMES.get(name, "None")
            case c.Alias(name, c.Tag() as tag) if tag.name == name:
                return self._type(tag)
            case c.Alias(name):
                return identifier(name)
            case c.Tag("enum"):
                return self._name(ctype)
            case c.Tag(name=name):
                if self._name(ctype) not in self._classes:
                    lines = self._class(self._records[name], self._name(ctype))
                    self.lines += [*lines, ""]
                return self._name(ctype)
            case c.Inline(record):
                name = inline_name or f"_anonymous{len(self._classes)}"
                lines = self._record(record, name)
                self.lines += lines
                return name
            case c.Array(item, length):
                return f"{self._type(item, inline_name)} * {length}"
            case c.Signature(result, parameters):
                listed = [result, *(each.type for each in parameters)]
                return f"CFUNCTYPE({', '.join(map(self._type, listed))})"
            case c.Pointer(target):
                if isinstance(target.resolved, c.Signature):
                    return self._type(target)
                if simple := simple_pointer(target):
                    return simple
                return self._pointer_to(self._type(target, inline_name))
        raise TypeError(f"unknown kind of type: {ctype!r}")
