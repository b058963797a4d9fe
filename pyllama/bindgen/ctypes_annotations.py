"""Type annotations for the ctypes module.

ctypes converts a value differently in each place, so one C type has several annotations. These are
the ones for `const char *`:

    as a result, or as a callback's argument    bytes | _Any
    as an argument                              _Text
    assigned to a field                         bytes | c_char_p | None

The names that start with an underscore are defined in `templates/ctypes.txt`.
"""

import ctypes

from pyllama.bindgen import model as c
from pyllama.bindgen.python_text import (
    TypeNames,
    identifier,
    parameter_names,
    python_type,
    simple_pointer,
)
from pyllama.bindgen.scalars import CTYPES_NAMES

_SCALARS = sorted(set(CTYPES_NAMES.values()))
_ACCEPTED_SCALARS = {"int": "_Int", "float": "_Float", "bool": "_Bool", "bytes": "_Char"}
_ACCEPTED_SCALARS["str"] = "str | c_wchar"


def scalar_pointer_aliases() -> list[str]:
    """Define aliases that accept a pointer to a scalar under any of that scalar's names.

    At run time `c_int` and `c_int32` are one class, but a type checker takes them for two.
    """
    lines = []
    for name in _SCALARS:
        same = [each for each in _SCALARS if getattr(ctypes, each) is getattr(ctypes, name)]
        for use, generic in (("argument", "_Reference"), ("field", "_Storage")):
            lines.append(f"_{name}_{use} = " + " | ".join(f"{generic}[{each}]" for each in same))
    return lines


class Annotations:
    """Writes the annotations for the functions, callbacks and structs of one API."""

    def __init__(self, api: c.Api) -> None:
        self._name = TypeNames(api)
        self._opaque = {each.name for each in api.all(c.Record) if each.fields is None}

    def parameters(self, signature: c.Signature) -> list[str]:
        named = zip(parameter_names(signature), signature.parameters, strict=True)
        listed = [f"{name}: {self._argument_type(each.type)}" for name, each in named]
        return [*listed, "/", "*args: _Any"] if signature.variadic else listed

    def callback_base(self, signature: c.Signature) -> str:
        arguments = ", ".join(self.result_type(each.type) for each in signature.parameters)
        is_void = self.result_type(signature.result) == "None"
        result = "object" if is_void else self._field_write_type(signature.result)
        return f"_Callback[[{arguments}], {result}]"

    def members(self, record: c.Record) -> list[str]:
        """The constructor and the fields of a struct, as lines of its class."""
        # A field that is named by a keyword can only be reached with getattr.
        fields = {each.name: each.type for each in record.members if each.name}
        fields = {name: ctype for name, ctype in fields.items() if identifier(name) == name}
        if list(fields) == [each.name for each in record.fields or ()]:
            listed = [
                f"{name}: {self._field_write_type(ctype)} = ..." for name, ctype in fields.items()
            ]
            lines = ["def __init__(", "    _self,", *(f"    {each}," for each in listed)]
            lines.append(") -> None: ...")
        else:
            lines = []
        return lines + [
            f"{name}: _Field[{self._field_read_type(ctype)}, {self._field_write_type(ctype)}]"
            for name, ctype in fields.items()
        ]

    def ctypes_class(self, ctype: c.CType) -> str:
        match ctype:
            case c.Alias(name, c.Signature() | c.Pointer(c.Signature())):
                return identifier(name)
            case c.Alias(target=target):
                return self.ctypes_class(target)
            case c.Builtin(name):
                return CTYPES_NAMES.get(name, "None")
            case c.Tag("enum"):
                return "c_int"
            case c.Tag():
                return self._name(ctype)
            case c.Signature():
                return "_Prototype"
            case c.Array(item):
                return f"_Array[{self.ctypes_class(item)}]"
            case c.Pointer(target):
                if isinstance(target.resolved, c.Signature):
                    return self.ctypes_class(target)
                if simple := simple_pointer(target):
                    return simple
                return f"_Pointer[{self.ctypes_class(target)}]"
        return "_Any"

    def result_type(self, ctype: c.CType) -> str:
        """The type of a result, or of a callback's argument."""
        match ctype.resolved, self.ctypes_class(ctype):
            # A null pointer comes back as None. With `| Any` a caller may test for that, but is not
            # forced to, as it would be by `| None`.
            case _, "c_char_p":
                return "bytes | _Any"
            case _, "c_wchar_p":
                return "str | _Any"
            case _, "c_void_p":
                return "int | _Any"
            case c.Pointer(), "_Pointer[c_char]":
                return "_Values[c_char, bytes, bytes]"
            case c.Pointer(target), _ if item := python_type(target):
                return f"_Values[{self.ctypes_class(target)}, {item}, list[{item}]]"
        return python_type(ctype) or self.ctypes_class(ctype)

    def _field_read_type(self, ctype: c.CType) -> str:
        return "bytes" if self.ctypes_class(ctype) == "_Array[c_char]" else self.result_type(ctype)

    def _field_write_type(self, ctype: c.CType) -> str:
        """What may be assigned to a field."""
        own = self.ctypes_class(ctype)
        match ctype.resolved, own:
            case _, "c_char_p":
                return "bytes | c_char_p | None"
            case _, "c_wchar_p":
                return "str | c_wchar_p | None"
            case _, "c_void_p":
                return "int | c_void_p | None"
            case _, "_Array[c_char]":
                return "bytes"
            case c.Array() | c.Tag("struct" | "union"), _:
                return f"{own} | tuple[_Any, ...]"
            case c.Pointer(target), _ if own.startswith("_Pointer["):
                item = self.ctypes_class(target)
                return f"_{item}_field" if item in _SCALARS else f"_Storage[{item}]"
        return _ACCEPTED_SCALARS.get(python_type(ctype) or "", own)

    def _argument_type(self, ctype: c.CType) -> str:
        """What may be passed as an argument."""
        own = self.ctypes_class(ctype)
        match ctype.resolved, own:
            case _, "c_char_p" | "_Pointer[c_char]":
                return "_Text"
            case _, "c_wchar_p":
                return "str | c_wchar_p | _Storage[c_wchar]"
            case _, "c_void_p":
                return "_Address"
            case _, "_Prototype":
                return "_CFuncPtr | None"
            case c.Signature() | c.Pointer(), _ if not own.startswith("_Pointer["):
                return f"_Function[{own}]"
            case c.Pointer(target), _:
                item = self.ctypes_class(target)
                if isinstance(tag := target.resolved, c.Tag) and tag.name in self._opaque:
                    return f"{own} | None"
                return f"_{item}_argument" if item in _SCALARS else f"_Reference[{item}]"
        return _ACCEPTED_SCALARS.get(python_type(ctype) or "", own)
