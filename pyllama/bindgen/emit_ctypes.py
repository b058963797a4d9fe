"""Writes a Python module that binds a prefix with the standard library alone."""

from collections.abc import Iterator
from importlib.resources import files
from string import Template
from textwrap import fill

from pyllama.bindgen import host
from pyllama.bindgen.model import (
    Alias,
    Api,
    Array,
    Builtin,
    Constant,
    CType,
    Declaration,
    Enum,
    Function,
    Inline,
    Pointer,
    Record,
    Signature,
    Tag,
    Typedef,
    spell,
)
from pyllama.bindgen.prefix import VERSION_FUNCTIONS, Binding
from pyllama.bindgen.python_text import (
    TypeNames,
    commented,
    describe,
    docstring,
    identifier,
    parameter_names,
    repeats_tag,
)
from pyllama.bindgen.scalars import CTYPES_NAMES, FLOATING

FOLDER_VARIABLE = "LLAMA_CPP_LIB_DIR"
_INDENT = "    "
_BASES = {"struct": "Structure", "union": "Union"}
_IMPORTS = {"CFUNCTYPE", "POINTER", "Structure", "Union", "c_char_p", "c_void_p"}
# A larger record travels in memory on every ABI, so that what it holds does not matter.
_LARGEST_IN_REGISTERS = 32


def callable_by_ctypes(api: Api) -> Api:
    """Omit what libffi would call wrongly: it has no unions, and guesses at their registers."""
    records = {each.name: each for each in api.all(Record)}

    def record_of(ctype: CType) -> Record | None:
        match ctype.resolved:
            case Tag("struct" | "union", name):
                return records[name]
            case Inline(record):
                return record
        return None

    def has_float_in_union(ctype: CType, in_union: bool = False) -> bool:
        if record := record_of(ctype):
            in_union |= record.kind == "union"
            return any(has_float_in_union(each.type, in_union) for each in record.fields or ())
        match ctype.resolved:
            case Array(item):
                return has_float_in_union(item, in_union)
            case Builtin(name):
                return in_union and name in FLOATING
        return False

    def by_value(signature: Signature) -> Iterator[CType]:
        for ctype in (signature.result, *(each.type for each in signature.parameters)):
            if (record := record_of(ctype)) and record.size <= _LARGEST_IN_REGISTERS:
                yield ctype

    unsafe = [f for f in api.all(Function) if any(map(has_float_in_union, by_value(f.signature)))]
    return api.without(unsafe, "ctypes cannot pass a small union of floats by value")


def emit_ctypes(binding: Binding) -> str:
    module = _Module(binding)
    for declaration in binding.api.declarations:
        module.declare(declaration)
    imports = ", ".join(sorted(_IMPORTS | set(CTYPES_NAMES.values()))) + ","
    head = Template(files("pyllama.bindgen").joinpath("templates/ctypes.txt").read_text("utf-8"))
    preamble = head.substitute(
        version=binding.version,
        versions=binding.versions,
        version_functions=VERSION_FUNCTIONS,
        variable=FOLDER_VARIABLE,
        folder=repr(str(binding.libraries["llama"].parent)),
        imports=fill(imports, 100, initial_indent=_INDENT, subsequent_indent=_INDENT),
        loads="\n".join(
            f"{_handle(name)} = _load{host.library_patterns(name)}" for name in binding.libraries
        ),
    )
    omitted = [f"# Not bound: {each}" for each in binding.api.omissions]
    return "\n".join([preamble, *module.lines, "", *omitted]) + "\n"


def _handle(library: str) -> str:
    return "_" + library.replace("-", "_")


def _constant(constant: Constant) -> list[str]:
    value = constant.value
    text = f"{value:#x}" if isinstance(value, int) and value > 0xFFFF else repr(value)
    return commented(f"{identifier(constant.name)} = {text}", describe(constant))


class _Module:
    def __init__(self, binding: Binding) -> None:
        self.lines: list[str] = []
        self._exports = binding.exports
        self._name = TypeNames(binding.api)
        self._records = {each.name: each for each in binding.api.all(Record)}
        self._c_names = {each.name for each in binding.api.declarations}
        self._classes: set[str] = set()
        self._pointers: set[str] = set()

    def declare(self, declaration: Declaration) -> None:
        # Naming a type may write its class, so each case names types before it adds its own lines.
        name = declaration.name
        match declaration:
            case Constant():
                lines = _constant(declaration)
            case Enum(members=members):
                lines = [
                    "",
                    *commented(f"{self._name(declaration)} = c_int", describe(declaration)),
                ]
                lines += [line for member in members for line in _constant(member)] + [""]
            case Record():
                lines = self._record(declaration, self._name(declaration))
            case Function(signature=signature):
                opening = f"_function({_handle(self._exports[name])}, "
                lines = self._callable(declaration, opening, signature)
            case Typedef(type=Pointer(Signature() as signature) | (Signature() as signature)):
                lines = self._callable(declaration, "_callback(", signature)
            case Typedef(type=ctype) if not repeats_tag(declaration):
                lines = commented(
                    f"{identifier(name)} = {self._type(ctype)}", describe(declaration)
                )
            case _:
                lines = []
        self.lines += lines[1:] if lines[:1] == self.lines[-1:] == [""] else lines

    def _callable(self, declaration: Declaration, opening: str, signature: Signature) -> list[str]:
        named = zip(parameter_names(signature), signature.parameters, strict=True)
        types = [self._type(signature.result)]
        if signature.variadic and isinstance(declaration, Function):
            types.append("True")
        types += [f"{name}={self._type(each.type)}" for name, each in named]
        doc = describe(declaration, spell(signature, declaration.name))
        return [
            "",
            f'{identifier(declaration.name)} = {opening}"{declaration.name}",',
            docstring(doc, _INDENT)[0] + ",",
            fill(", ".join(types) + ")", 100, initial_indent=_INDENT, subsequent_indent=_INDENT),
            "",
        ]

    def _class(self, record: Record, name: str) -> list[str]:
        self._classes.add(name)
        base = "_Opaque" if record.fields is None else _BASES[record.kind]
        # With no __dict__, assigning to a misspelt field raises.
        body = [*docstring(describe(record), _INDENT), f"{_INDENT}__slots__ = ()"]
        return ["", f"class {name}({base}):", *body]

    def _record(self, record: Record, name: str) -> list[str]:
        if record.fields is None:
            return [] if name in self._classes else [*self._class(record, name), ""]
        rows, anonymous = [], []
        for index, field in enumerate(record.fields):
            label = field.name or f"_member{index}"
            anonymous += [] if field.name else [label]
            kind = self._type(field.type, inline_name=f"_{name}_{label}")
            rows.append((f'("{label}", {kind}),', field.comment))
        if name in self._classes:
            lines, owner, indent = [""], f"{name}.", ""
        else:
            lines, owner, indent = self._class(record, name), _INDENT, _INDENT
        if anonymous:
            lines.append(f"{owner}_anonymous_ = {anonymous}")
        lines.append(f"{owner}_fields_ = [")
        lines += [line for row in rows for line in commented(*row, indent + _INDENT)]
        return [*lines, f"{indent}]", ""]

    def _pointer_to(self, name: str) -> str:
        """A record's pointer type is named once: that reads, compiles and loads faster."""
        short = f"{name}_p"
        if name not in self._classes or short in self._c_names:
            return f"POINTER({name})"
        if short not in self._pointers:
            self._pointers.add(short)
            self.lines.append(f"{short} = POINTER({name})")
        return short

    def _type(self, ctype: CType, inline_name: str = "") -> str:
        match ctype:
            case Builtin(name):
                return CTYPES_NAMES.get(name, "None")
            case Alias(name, Tag() as tag) if tag.name == name:
                return self._type(tag)
            case Alias(name):
                return identifier(name)
            case Tag("enum"):
                return self._name(ctype)
            case Tag(name=name):
                if self._name(ctype) not in self._classes:
                    lines = self._class(self._records[name], self._name(ctype))
                    self.lines += [*lines, ""]
                return self._name(ctype)
            case Inline(record):
                name = inline_name or f"_anonymous{len(self._classes)}"
                lines = self._record(record, name)
                self.lines += lines
                return name
            case Array(item, length):
                return f"{self._type(item, inline_name)} * {length}"
            case Signature(result, parameters):
                listed = [result, *(each.type for each in parameters)]
                return f"CFUNCTYPE({', '.join(map(self._type, listed))})"
            case Pointer(target):
                match target.resolved:
                    case Builtin("void" | "FILE"):
                        return "c_void_p"
                    case Builtin("char", const=True):
                        return "c_char_p"
                    case Signature():
                        return self._type(target)
                return self._pointer_to(self._type(target, inline_name))
        raise TypeError(f"unknown kind of type: {ctype!r}")
