"""What the two emitters of Python share: names, comments and docstrings."""

import keyword
import textwrap

from pyllama.bindgen.model import (
    Api,
    Builtin,
    CType,
    Declaration,
    Enum,
    Record,
    Signature,
    Tag,
    Typedef,
)
from pyllama.bindgen.scalars import CTYPES_NAMES, FLOATING

# The ctypes module needs these for itself, after it has begun to define C's names.
_RESERVED = {"CFUNCTYPE", "POINTER", "TYPE_CHECKING", "c_char_p", "c_void_p", "c_wchar_p"}
_RESERVED |= {*CTYPES_NAMES.values(), "_function", "_callback", "_ctypes", "_Structure", "_Opaque"}


def identifier(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name in _RESERVED else name


def parameter_names(signature: Signature) -> list[str]:
    names = [identifier(each.name or "") for each in signature.parameters]
    # A parameter may have no name, or one that is made up here for another.
    taken = {*names, "self", *["args"] * signature.variadic}
    for position, name in enumerate(names):
        if not name or name == "self" or (name == "args" and signature.variadic):
            name = name or f"arg{position}"
            while name in taken:
                name += "_"
            names[position] = name
    return names


def simple_pointer(target: CType) -> str | None:
    """The simple ctypes type that stands for a pointer to `target`, if there is one."""
    match target.resolved:
        case Builtin("void" | "FILE"):
            return "c_void_p"
        case Builtin("char", const=True):
            return "c_char_p"
        case Builtin("wchar_t", const=True):
            return "c_wchar_p"
    return None


def python_type(ctype: CType) -> str | None:
    """The built-in type that a C number or character becomes, or `None` for any other `ctype`."""
    match ctype.resolved:
        case Builtin("void" | "FILE"):
            return None
        case Builtin(name) if name in FLOATING:
            return "float"
        case Builtin(name):
            return {"bool": "bool", "char": "bytes", "wchar_t": "str"}.get(name, "int")
        case Tag("enum"):
            return "int"
    return None


class TypeNames:
    """Python names for tags. `struct x` is `x`, or `struct_x` where C has another `x` too."""

    def __init__(self, api: Api) -> None:
        self._taken = {
            each.name
            for each in api.declarations
            if not isinstance(each, Record | Enum) and not repeats_tag(each)
        }

    def __call__(self, named: Tag | Record | Enum) -> str:
        kind = "enum" if isinstance(named, Enum) else named.kind
        return f"{kind}_{named.name}" if named.name in self._taken else identifier(named.name)


def repeats_tag(declaration: Declaration) -> bool:
    """Whether this is a `typedef struct x x`."""
    match declaration:
        case Typedef(type=Tag(name=name)):
            return name == declaration.name
    return False


def describe(declaration: Declaration, *more: str) -> str:
    deprecated = declaration.deprecated
    notice = "" if deprecated is None else f"Deprecated: {deprecated}".removesuffix(": ")
    return "\n\n".join(filter(None, [declaration.comment, notice, *more]))


def docstring(text: str, indent: str = "") -> list[str]:
    if not text:
        return []
    text = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    ending = "\n" if "\n" in text or text.endswith('"') else ""
    return [textwrap.indent(f'"""{text}{ending}"""', indent)]


def commented(code: str, comment: str, indent: str = "") -> list[str]:
    """The lines for `code` with its comment: at its end if that fits, and otherwise above it."""
    if "\n" not in comment and len(code + comment) < 90:
        return [f"{indent}{code}  # {comment}" if comment else indent + code]
    return [*(f"{indent}# {line}".rstrip() for line in comment.splitlines()), indent + code]
