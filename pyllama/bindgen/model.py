"""One model of a C API, which every emitter and the diff read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeVar


@dataclass(frozen=True, kw_only=True)
class CType:
    const: bool = False

    @property
    def resolved(self) -> CType:
        """This type, with the typedefs that name it looked through."""
        return self


@dataclass(frozen=True)
class Builtin(CType):
    """A type of the language or of its standard library: `int`, `size_t`, `void`, `FILE`."""

    name: str


@dataclass(frozen=True)
class Alias(CType):
    """A use of a typedef."""

    name: str
    target: CType

    @property
    def resolved(self) -> CType:
        target = self.target.resolved
        return replace(target, const=True) if self.const else target


@dataclass(frozen=True)
class Tag(CType):
    """A use of a struct, union or enum.

    For `typedef struct { ... } x`, which has no tag, `name` is the typedef's and `tagged` is False.
    """

    kind: Literal["struct", "union", "enum"]
    name: str
    tagged: bool = True


@dataclass(frozen=True)
class Inline(CType):
    """A struct or union with no name, defined as a member of another."""

    record: Record


@dataclass(frozen=True)
class Pointer(CType):
    target: CType


@dataclass(frozen=True)
class Array(CType):
    item: CType
    length: int


@dataclass(frozen=True)
class Parameter:
    name: str | None
    type: CType


@dataclass(frozen=True)
class Signature(CType):
    result: CType
    parameters: tuple[Parameter, ...]
    variadic: bool = False


@dataclass(frozen=True)
class Location:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Declaration:
    name: str
    location: Location
    comment: str = ""
    deprecated: str | None = None
    """The header's hint, which may be empty; `None` when not deprecated."""


@dataclass(frozen=True, kw_only=True)
class Function(Declaration):
    signature: Signature
    returns: bool = True


@dataclass(frozen=True, kw_only=True)
class Typedef(Declaration):
    type: CType


@dataclass(frozen=True)
class Address:
    """An integer that is cast to a pointer, such as `((sqlite3_destructor_type) -1)`."""

    type: CType
    number: int

    def __repr__(self) -> str:
        return f"({spell(self.type)}) {self.number}"


@dataclass(frozen=True, kw_only=True)
class Constant(Declaration):
    """A macro or a `static const`."""

    value: int | float | bytes | Address


@dataclass(frozen=True, kw_only=True)
class Enum(Declaration):
    members: tuple[Constant, ...]
    tagged: bool = True

    @property
    def is_unsigned(self) -> bool:
        """Whether a member is too large for an `int`, as the last of 32 flags is."""
        return any(isinstance(each.value, int) and each.value >= 2**31 for each in self.members)


@dataclass(frozen=True)
class Field:
    name: str | None
    type: CType
    offset: int
    comment: str = ""


@dataclass(frozen=True, kw_only=True)
class Record(Declaration):
    """A struct or union. An opaque one has `fields` of `None`."""

    kind: Literal["struct", "union"]
    fields: tuple[Field, ...] | None = None
    size: int = 0
    alignment: int = 1
    tagged: bool = True

    @property
    def members(self) -> list[Field]:
        """The fields that C reaches by name, those of anonymous members included."""
        members = []
        for field in self.fields or ():
            if field.name is None and isinstance(field.type, Inline):
                inner = field.type.record.members
                members += [replace(each, offset=field.offset + each.offset) for each in inner]
            else:
                members.append(field)
        return members


@dataclass(frozen=True)
class Omission:
    """Something in the headers that the binding lacks, and why."""

    location: Location
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.location}: {self.name}: {self.reason}"


_D = TypeVar("_D", bound=Declaration)


@dataclass(frozen=True)
class Api:
    """All that some headers declare, in their order."""

    declarations: tuple[Declaration, ...]
    omissions: tuple[Omission, ...]
    headers: tuple[str, ...]
    """The names of the files that were read. Folders are added to tell two of one name apart."""

    def all(self, kind: type[_D]) -> list[_D]:
        return [each for each in self.declarations if isinstance(each, kind)]

    def without(self, functions: list[Function], reason: str) -> Api:
        """This API with `functions` turned into omissions."""
        gone = set(map(id, functions))
        kept = tuple(each for each in self.declarations if id(each) not in gone)
        omitted = tuple(Omission(each.location, each.name, reason) for each in functions)
        return Api(kept, self.omissions + omitted, self.headers)


def spell(ctype: CType, declarator: str = "") -> str:
    """The C text that declares `declarator` to be a `ctype`, such as `const char *name`."""
    const = "const " if ctype.const else ""
    match ctype:
        case Pointer(target):
            inner = f"*{const}{declarator}".strip()
            return spell(target, f"({inner})" if isinstance(target, Array | Signature) else inner)
        case Array(item, length):
            return spell(item, f"{declarator}[{length}]")
        case Signature(result, parameters, variadic):
            listed = [spell(each.type, each.name or "") for each in parameters] + ["..."] * variadic
            return spell(result, f"{declarator}({', '.join(listed) or 'void'})")
        case Inline(record):
            body = " ".join(f"{spell(each.type, each.name or '')};" for each in record.fields or ())
            base = f"{record.kind} {{ {body} }}"
        case Tag(kind, name, True):
            base = f"{kind} {name}"
        case Tag(name=name) | Builtin(name) | Alias(name):
            base = name
    return f"{const}{base} {declarator}".strip()
