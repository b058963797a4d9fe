"""Writes type stubs for a CFFI module's `ffi` and `lib`."""

from importlib.resources import files

from pyllama.bindgen import model as c
from pyllama.bindgen.python_text import (
    TypeNames,
    describe,
    docstring,
    identifier,
    parameter_names,
    python_type,
)

_INDENT = "    "


def emit_pyi(api: c.Api) -> str:
    stubs = _Stubs(api)
    lines = [files("pyllama.bindgen").joinpath("templates/stubs.txt").read_text("utf-8")]
    for record in api.all(c.Record):
        lines += stubs.record(record)
    lines += ["class Lib:", *docstring("The library's functions and constants.", _INDENT)]
    for declaration in api.declarations:
        match declaration:
            case c.Function():
                lines += stubs.function(declaration)
            case c.Constant():
                lines += _constant(declaration)
            case c.Enum():
                lines += [line for member in declaration.members for line in _constant(member)]
    lines += ["", "ffi: FFI", "lib: Lib", ""]
    lines += [f"# Not bound: {each}" for each in api.omissions]
    return "\n".join(lines) + "\n"


def _constant(constant: c.Constant) -> list[str]:
    pointers: dict[type, str] = {bytes: "Pointer[bytes]", c.Address: "Pointer[Any]"}
    kind = pointers.get(type(constant.value), type(constant.value).__name__)
    return [
        f"{_INDENT}{identifier(constant.name)}: Final[{kind}]",
        *docstring(describe(constant), _INDENT),
    ]


class _Stubs:
    def __init__(self, api: c.Api) -> None:
        self._name = TypeNames(api)
        self._opaque = {each.name for each in api.all(c.Record) if each.fields is None}

    def record(self, record: c.Record) -> list[str]:
        lines = [f"class {self._name(record)}(CData):"]
        lines += docstring(describe(record), _INDENT)
        lines.append(f"{_INDENT}_c_name: Literal[{record.name!r}]")
        for field in record.members:
            # A pointer field accepts more types than it returns, which one annotation cannot say.
            is_pointer = isinstance(field.type.resolved, c.Pointer | c.Array)
            kind = "Any" if is_pointer else self._result_type(field.type)
            lines.append(f"{_INDENT}{identifier(field.name or '')}: {kind}")
            lines += docstring(field.comment, _INDENT)
        return [*lines, f"{self._name(record)}_p: TypeAlias = Pointer[{self._name(record)}]", ""]

    def function(self, function: c.Function) -> list[str]:
        signature = function.signature
        named = zip(parameter_names(signature), signature.parameters, strict=True)
        listed = [
            "self",
            *(f"{name}: {self._argument_type(each.type)}" for name, each in named),
            "/",
        ]
        listed += ["*args: CData"] * signature.variadic
        result = self._result_type(signature.result)
        hint = function.deprecated
        return [
            *([] if hint is None else [f"{_INDENT}@deprecated({hint!r})"]),
            f"{_INDENT}def {identifier(function.name)}({', '.join(listed)}) -> {result}:",
            *docstring(describe(function, c.spell(signature, function.name)), _INDENT * 2),
        ]

    def _result_type(self, ctype: c.CType) -> str:
        """The Python type that CFFI returns for a `ctype`."""
        if scalar := python_type(ctype):
            return scalar
        match ctype.resolved:
            case c.Builtin("void"):
                return "None"
            case c.Builtin("FILE") | c.Inline() | c.Signature():
                return "Any"
            case c.Tag() as tag:
                return self._name(tag)
            case c.Pointer(item) | c.Array(item):
                return f"Pointer[{self._item(item)}]"
        raise TypeError(f"unknown kind of type: {ctype!r}")

    def _item(self, ctype: c.CType) -> str:
        return self._result_type(ctype).replace("None", "Any")

    def _argument_type(self, ctype: c.CType) -> str:
        """The Python types that CFFI accepts for a `ctype`."""
        match ctype.resolved:
            case c.Tag("struct" | "union") as tag:
                return f"{self._name(tag)} | dict[str, Any]"
            case c.Pointer(target):
                return self._pointer_argument_type(target.resolved)
        return self._result_type(ctype)

    def _pointer_argument_type(self, target: c.CType) -> str:
        pointer = f"PointerTo[{self._item(target)}]"
        match target:
            case c.Signature():
                return "CData"
            case c.Builtin("FILE"):
                return "CData | IO[Any]"
            case c.Builtin("void"):
                return "CData | bytes"
            case c.Builtin("char" | "unsigned char" | "uint8_t"):
                return f"{pointer} | bytes"
            case c.Builtin("wchar_t"):
                return f"{pointer} | str"
            case c.Tag(name=name) if name in self._opaque:
                return pointer
            case c.Builtin() | c.Tag("enum"):
                item = self._result_type(target)
                return f"{pointer} | list[{item}] | tuple[{item}, ...]"
        return f"{pointer} | list[Any]"
