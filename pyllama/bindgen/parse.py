"""Builds the model from pycparser's trees.

For example, `struct point { char tag; int x; }; int area(struct point * p);` gives

- a `Record` named `point`, of size 8, whose fields have the offsets 0 and 4, and
- a `Function` named `area`, whose parameter has the type `Pointer(Tag("struct", "point"))`.

A declaration that cannot be bound, such as a variable, raises `InexpressibleError`. It becomes an
`Omission`, and the rest of the header is still read. A struct that cannot be laid out, such as one
with a bit-field, stays as an opaque type, so that the functions that point to it are kept.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pycparser import c_ast
from pycparser.c_parser import CParser, ParseError

from pyllama.bindgen import model as c
from pyllama.bindgen import scalars, system
from pyllama.bindgen.comments import comment_for
from pyllama.bindgen.errors import BindgenError, InexpressibleError
from pyllama.bindgen.evaluate import Integer, Value, convert, evaluate, integer
from pyllama.bindgen.preprocess import Macro, Source, preprocess
from pyllama.bindgen.statements import Statement
from pyllama.bindgen.syntax_errors import explain

# These change neither a layout nor a calling convention.
_HARMLESS = """
    access alloc_align alloc_size always_inline artificial assume_aligned availability cdecl cold
    const deprecated error externally_visible flag_enum format format_arg gnu_inline hot leaf malloc
    may_alias no_instrument_function noinline nonnull nonstring noplt noreturn nothrow pure
    returns_nonnull sentinel unavailable unused used visibility warn_unused_result warning weak
"""
_HARMLESS_ATTRIBUTES = frozenset(_HARMLESS.split())
# Macros such as GGML_API stand for words of a declaration, and have no value to bind.
_SPECIFIERS = re.compile(r"(\s*(extern|restrict|_Noreturn|__attribute__\s*\(\(.*\)\)))*")


def parse_headers(
    headers: Sequence[Path], include_dirs: Sequence[Path] = (), defines: Sequence[str] = ()
) -> c.Api:
    """Read `headers` and those that they include, the C library's excepted."""
    return _Builder(preprocess(headers, include_dirs, defines)).build()


def _parse(text: str, typedefs: Sequence[str]) -> list[Any]:
    """Parse `text`. A C parser has to know which names are types, so those are declared first."""
    prelude = "".join(f"typedef int {name};" for name in typedefs) + "\n"
    return list(CParser().parse(prelude + text).ext[len(typedefs) :])


def _parse_statements(statements: list[Statement]) -> list[Any]:
    """Parse all statements as one text.

    A `#line` directive gives each statement its index as its file name. So a node's `coord.file`
    leads back to its statement, and its `coord.line` is its line in the header.
    """
    text = []
    for index, statement in enumerate(statements):
        current = None
        for line, token in statement.tokens:
            if line != current:
                text.append(f'\n#line {line} "{index}"\n')
                current = line
            text.append(token)
    try:
        return _parse("".join(text), system.TYPEDEFS)
    except ParseError as error:
        raise BindgenError(explain(str(error), statements)) from None


def _plain(value: Value) -> int | float | bytes | c.Address:
    return value.value if isinstance(value, Integer) else value


def _deprecation(attributes: list[str]) -> str | None:
    for attribute in attributes:
        if re.search(r"(^|,)\s*(__)?deprecated", attribute):
            return "".join(re.findall(r'"((?:\\.|[^"\\])*)"', attribute)).replace('\\"', '"')
    return None


def _attribute_names(attribute: str) -> list[str]:
    """`format` and `cold`, for `__format__(printf, 1, 2), cold`."""
    text, count = re.sub(r'"(\\.|[^"\\])*"', "", attribute), 1
    while count:
        text, count = re.subn(r"\([^()]*\)", "", text)
    return [name.strip("_") for name in re.findall(r"\w+", text)]


def _name_of(node: Any) -> str:
    node = node.decl if isinstance(node, c_ast.FuncDef) else node
    return getattr(node, "name", None) or getattr(getattr(node, "type", None), "name", None) or "?"


class _Builder:
    def __init__(self, source: Source) -> None:
        self.values: dict[str, Value] = {}
        self._source = source
        self._statement = Statement(c.Location("", 0))
        self._omissions: list[c.Omission] = []
        # In `typedef struct { ... } x, *x_p;` both declarations share the struct's node.
        self._defined: dict[Any, c.CType] = {}
        # The key is `(is_tag, name)`, since in C `struct x` and a plain `x` are different names.
        self._declarations: dict[tuple[bool, str], c.Declaration] = {}

    def build(self) -> c.Api:
        for node in _parse_statements(self._source.statements):
            self._statement = self._source.statements[int(node.coord.file)]
            try:
                self._declare(node)
            except InexpressibleError as error:
                self._omit(self._statement.location, _name_of(node), error)
        for macro in self._source.macros:
            try:
                self._define(macro)
            except InexpressibleError as error:
                self._omit(macro.location, macro.name, error)
        declarations = tuple(self._declarations.values())
        return c.Api(declarations, tuple(self._omissions), tuple(self._source.lines))

    def type_of(self, node: Any, typedef: str = "") -> c.CType:
        """`typedef` is the name that an untagged struct, union or enum will go by."""
        if "_Atomic" in (getattr(node, "quals", None) or ()):
            raise InexpressibleError("it uses an atomic type")
        match node:
            case c_ast.Typename() | c_ast.Decl():
                return self.type_of(node.type)
            case c_ast.TypeDecl():
                return replace(self.type_of(node.type, typedef), const="const" in node.quals)
            case c_ast.PtrDecl():
                return c.Pointer(self.type_of(node.type), const="const" in node.quals)
            case c_ast.ArrayDecl() if node.dim is not None:
                return c.Array(self._complete_type(node.type), integer(node.dim, self).value)
            case c_ast.ArrayDecl():
                raise InexpressibleError("it has an array of no fixed length")
            case c_ast.FuncDecl():
                return self._signature(node)
            case c_ast.Struct() | c_ast.Union() | c_ast.Enum():
                if node not in self._defined:
                    define = self._enum if isinstance(node, c_ast.Enum) else self._record
                    self._defined[node] = define(node, typedef)
                return self._defined[node]
        return self._named_type(scalars.canonical_name(node.names))

    def _named_type(self, name: str) -> c.CType:
        if (False, name) not in self._declarations:
            if name in scalars.CTYPES_NAMES or name in ("void", "FILE"):
                return c.Builtin(name)
            self._declare_system_type(name)
        match self._declarations.get((False, name)):
            case c.Typedef(type=target):
                return c.Alias(name, target)
            case c.Record(kind=kind):
                return c.Tag(kind, name, tagged=False)
            case c.Enum():
                return c.Tag("enum", name, tagged=False)
        raise InexpressibleError(f"it uses the type {name}, which cannot be bound")

    def _declare_system_type(self, name: str) -> None:
        """Declare a type such as `off_t` where it is first used, as its header is not read."""
        where = self._statement.location
        scalar = system.SCALAR_TYPEDEFS.get(name)
        if scalar or name in system.POINTER_TYPEDEFS:
            ctype = c.Builtin(scalar) if scalar else c.Pointer(c.Builtin("void"))
            self._declarations[False, name] = c.Typedef(name=name, location=where, type=ctype)
        elif name in system.OPAQUE_TYPEDEFS:
            record = c.Record(name=name, location=where, kind="struct", tagged=False)
            self._declarations[False, name] = record

    def _declare_system_struct(self, name: str) -> None:
        """If the header goes on to define a struct of this name, that one takes its place."""
        user, self._statement = self._statement, Statement(self._statement.location)
        text = f"struct {name} {{ {system.STRUCTS[name]} }};"
        self._record(_parse(text, system.TYPEDEFS)[0].type, "")
        self._statement = user

    def size_and_alignment(self, ctype: c.CType) -> tuple[int, int]:
        match ctype.resolved:
            case c.Builtin(name) if name in scalars.CTYPES_NAMES:
                return scalars.size_and_alignment(name)
            case c.Tag("enum"):
                return scalars.size_and_alignment("int")
            case c.Pointer():
                return scalars.POINTER_SIZE, scalars.POINTER_SIZE
            case c.Array(item, length):
                size, alignment = self.size_and_alignment(item)
                return size * length, alignment
            case c.Inline(record):
                return record.size, record.alignment
            case c.Tag(_, name, tagged):
                named = self._declarations[tagged, name]
                if isinstance(named, c.Record) and named.fields is not None:
                    return named.size, named.alignment
        raise InexpressibleError(f"it needs the size of {c.spell(ctype)}, which is not known")

    def _omit(self, location: c.Location, name: str, error: InexpressibleError) -> None:
        self._omissions.append(c.Omission(location, name, str(error)))

    def _comment(self, first: int, last: int) -> str:
        if not self._statement.last_line:  # It is one of the system's, and in no header.
            return ""
        return comment_for(self._source.lines[self._statement.location.file], first, last)

    def _common_fields(self, name: str, *, has_body: bool = False) -> dict[str, Any]:
        """The fields that every `Declaration` has, for the current statement.

        With `has_body`, the comments inside the braces are left for the members.
        """
        statement = self._statement
        first = statement.location.line
        return {
            "name": name,
            "location": statement.location,
            "comment": self._comment(first, first if has_body else statement.last_line),
            "deprecated": None if has_body else _deprecation(statement.attributes),
        }

    def _declare(self, node: Any) -> None:
        if isinstance(node, c_ast.StaticAssert):
            return
        if isinstance(node, c_ast.FuncDef):
            raise InexpressibleError("an inline function is in no library")
        if not isinstance(node, c_ast.Decl | c_ast.Typedef):
            raise InexpressibleError("it is not a declaration")
        # Where the statement defines a struct, an attribute costs only that struct's layout.
        base = node
        while hasattr(base, "type"):
            base = base.type
        if getattr(base, "decls", None) is None:
            self._check_attributes()
        name = node.name
        if isinstance(node, c_ast.Typedef):
            ctype = self.type_of(node.type, typedef=name)
            # A header may repeat the C library's `uint8_t`, which CFFI does not let it define.
            is_standard = name in scalars.STANDARD_TYPEDEFS and name != "bool"
            if (False, name) not in self._declarations and not is_standard:
                self._declarations[False, name] = c.Typedef(**self._common_fields(name), type=ctype)
            return
        ctype = self.type_of(node.type)
        if name is None:
            return
        if isinstance(signature := ctype.resolved, c.Signature):
            if label := self._statement.label:
                raise InexpressibleError(f"the library has it under another name, {label}")
            returns = "_Noreturn" not in node.funcspec
            function = c.Function(**self._common_fields(name), signature=signature, returns=returns)
            self._declarations.setdefault((False, name), function)
        elif node.init is not None and ctype.const:
            self.values[name] = value = convert(evaluate(node.init, self), ctype)
            self._declarations[False, name] = c.Constant(
                **self._common_fields(name), value=_plain(value)
            )
        else:
            raise InexpressibleError("variables are not bound")

    def _check_attributes(self) -> None:
        for attribute in self._statement.attributes:
            if not _HARMLESS_ATTRIBUTES.issuperset(_attribute_names(attribute)):
                raise InexpressibleError(f"__attribute__(({attribute})) is not supported")

    def _define(self, macro: Macro) -> None:
        # A macro may only announce an enum's member, or be a faster way to call a function.
        hidden = self._declarations.get((False, macro.name))
        if macro.expansion == macro.name or isinstance(hidden, c.Function | c.Typedef | c.Record):
            return
        if macro.expansion is None:
            raise InexpressibleError("a macro that takes arguments")
        if _SPECIFIERS.fullmatch(macro.expansion):
            return
        if macro.expansion.isidentifier() and macro.expansion not in self.values:
            raise InexpressibleError(f"a macro that stands for {macro.expansion}")
        self._statement = Statement(macro.location, macro.location.line)
        words = set(re.findall(r"\w+", macro.expansion))
        typedefs = [
            word
            for word in words
            if word in system.TYPEDEFS
            or isinstance(self._declarations.get((False, word)), c.Typedef | c.Record | c.Enum)
        ]
        try:
            nodes = _parse(f"int x = ({macro.expansion});", typedefs)
        except ParseError:
            raise InexpressibleError("a macro that is not an expression") from None
        where = macro.location
        value = _plain(evaluate(nodes[0].init, self))
        if self.values.get(macro.name) is None:
            self._declarations[False, macro.name] = c.Constant(
                name=macro.name,
                location=where,
                comment=self._comment(where.line, where.line),
                value=value,
            )
        elif _plain(self.values[macro.name]) != value:
            raise InexpressibleError("a macro that hides a constant of the same name")

    def _complete_type(self, node: Any) -> c.CType:
        """The type of something that is held or passed by value. Raises if its size is unknown."""
        ctype = self.type_of(node)
        if ctype.resolved != c.Builtin("void"):
            self.size_and_alignment(ctype)
        return ctype

    def _signature(self, node: Any) -> c.Signature:
        # `int f();` has no parameters, as in C++ and C23.
        written = node.args.params if node.args else []
        listed = [each for each in written if not isinstance(each, c_ast.EllipsisParam)]
        parameters = tuple(c.Parameter(each.name, self._parameter(each)) for each in listed)
        if [each.type.resolved for each in parameters] == [c.Builtin("void")]:
            parameters = ()
        return c.Signature(self._complete_type(node.type), parameters, len(listed) < len(written))

    def _parameter(self, node: Any) -> c.CType:
        """The type of a parameter. As in C, an array or a function becomes a pointer."""
        if isinstance(node, c_ast.ID):
            raise InexpressibleError(f"it uses the type {node.name}, which cannot be bound")
        if isinstance(node.type, c_ast.ArrayDecl):
            return c.Pointer(self.type_of(node.type.type))
        match (ctype := self.type_of(node)).resolved:
            case c.Array(item, const=const):
                return c.Pointer(replace(item, const=True) if const else item)
            case c.Tag(name=name, tagged=False) if name in system.PASSED_AS_POINTERS:
                return c.Pointer(c.Builtin("void"))
            case c.Signature():
                return c.Pointer(ctype)
        return self._complete_type(node)

    def _record(self, node: Any, typedef: str) -> c.CType:
        name, tagged = node.name or typedef, node.name is not None
        is_new = tagged and (True, name) not in self._declarations
        if is_new and node.decls is None and name in system.STRUCTS:
            self._declare_system_struct(name)
        record = c.Record(
            **self._common_fields(name, has_body=True),
            kind="union" if isinstance(node, c_ast.Union) else "struct",
            tagged=tagged,
        )
        if tagged:
            # Any mention of a new tag declares an opaque type. The statement's comment describes
            # that type only if it is one line with no function in it, such as `struct x;`.
            stands_alone = self._statement.last_line == record.location.line and not any(
                token == "(" for _, token in self._statement.tokens
            )
            opaque = record if stands_alone else replace(record, comment="")
            self._declarations.setdefault((True, name), opaque)
        if node.decls is not None:
            try:
                record = self._lay_out(record, node.decls)
            except InexpressibleError as error:
                if not name:
                    raise
                self._omit(record.location, name, InexpressibleError(f"it is opaque: {error}"))
            if not name:
                return c.Inline(record)
            # A definition must come after the types that its fields use.
            self._declarations.pop((tagged, name), None)
            self._declarations[tagged, name] = record
        return c.Tag(record.kind, name, tagged)

    def _lay_out(self, record: c.Record, nodes: list[Any]) -> c.Record:
        """Give `record` its fields and size. `end + -end % align` rounds `end` up to `align`."""
        self._check_attributes()
        if self._statement.packed:
            raise InexpressibleError("#pragma pack is not supported")
        fields, end, alignment = [], 0, 1
        for node in nodes:
            if isinstance(node, c_ast.StaticAssert):
                continue
            line = node.coord.line
            if not isinstance(node, c_ast.Decl) or node.bitsize is not None or node.align:
                where = replace(record.location, line=line)
                raise InexpressibleError(f"the member at {where} is a bit-field or is aligned")
            ctype = self.type_of(node)
            if node.name is None and not isinstance(ctype, c.Inline):
                continue  # It declares a type, and takes no room.
            size, align = self.size_and_alignment(ctype)
            offset = 0 if record.kind == "union" else end + -end % align
            fields.append(c.Field(node.name, ctype, offset, self._comment(line, line)))
            end, alignment = max(end, offset + size), max(alignment, align)
        size = end + -end % alignment
        return replace(record, fields=tuple(fields), size=size, alignment=alignment)

    def _enum(self, node: Any, typedef: str) -> c.CType:
        name, tagged = node.name or typedef, node.name is not None
        if node.values is None:
            if (True, name) not in self._declarations:
                raise InexpressibleError(f"it uses enum {name}, which cannot be bound")
            return c.Tag("enum", name)
        members, value, lowest, highest = [], -1, 0, 0
        for each in node.values.enumerators:
            value = value + 1 if each.value is None else integer(each.value, self).value
            lowest, highest = min(lowest, value), max(highest, value)
            if lowest < -(2**31) or highest >= (2**31 if lowest < 0 else 2**32):
                raise InexpressibleError(f"{each.name} does not fit in an int")
            self.values[each.name] = Integer(value, unsigned=value >= 2**31)
            line = each.coord.line
            where, comment = replace(self._statement.location, line=line), self._comment(line, line)
            members.append(c.Constant(name=each.name, location=where, comment=comment, value=value))
        if not name:
            self._declarations.update({(False, each.name): each for each in members})
            return c.Builtin("int" if highest < 2**31 else "unsigned int")
        common = self._common_fields(name, has_body=True)
        self._declarations[tagged, name] = c.Enum(**common, members=tuple(members), tagged=tagged)
        return c.Tag("enum", name, tagged)
