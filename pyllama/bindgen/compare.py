"""What changed between two versions of an API, and whether it breaks the ABI."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pyllama.bindgen import model as c

_Finding = tuple[str, bool]  # a description, and whether it breaks the ABI


@dataclass(frozen=True)
class Change:
    action: Literal["added", "removed", "changed"]
    kind: str
    """`function`, `struct`, `union`, `enum`, `typedef` or `constant`."""
    name: str
    location: c.Location
    breaks_abi: bool
    """Whether code compiled against the old headers may go wrong with the new libraries."""
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        mark = "  [breaks ABI]" if self.breaks_abi else ""
        title = f"{self.action} {self.kind} {self.name} ({self.location}){mark}"
        return "\n    ".join([title, *self.details])


def diff(old: c.Api, new: c.Api) -> list[Change]:
    """The changes from `old` to `new`, sorted by action, kind and name."""
    before, after = _index(old), _index(new)
    comparison = _Comparison(old, new)
    changes = []
    for key in before.keys() | after.keys():
        was, now = before.get(key), after.get(key)
        if was and now:
            if findings := list(comparison.between(was, now)):
                details, breaks = zip(*findings, strict=True)
                changes.append(Change("changed", *key, now.location, any(breaks), details))
        elif now:
            changes.append(Change("added", *key, now.location, False))
        elif was:
            # Macros and typedefs exist in source code only.
            breaks_abi = not isinstance(was, c.Constant | c.Typedef)
            changes.append(Change("removed", *key, was.location, breaks_abi))
    return sorted(changes, key=lambda change: (change.action, change.kind, change.name))


def _index(api: c.Api) -> dict[tuple[str, str], c.Declaration]:
    return {
        (each.kind if isinstance(each, c.Record) else type(each).__name__.lower(), each.name): each
        for each in api.declarations
    }


def _abi_type(ctype: c.CType) -> c.CType:
    """`ctype` less all that does not affect the ABI: typedefs, `const` and parameter names."""
    match ctype:
        case c.Alias(target=target):
            return _abi_type(target)
        case c.Pointer(target):
            return c.Pointer(_abi_type(target))
        case c.Array(item, length):
            return c.Array(_abi_type(item), length)
        case c.Signature(result, parameters, variadic):
            bare = tuple(c.Parameter(None, _abi_type(each.type)) for each in parameters)
            return c.Signature(_abi_type(result), bare, variadic)
    return replace(ctype, const=False)


def _compare_types(old: c.CType, new: c.CType, name: str) -> Iterator[_Finding]:
    was, now = c.spell(old, name), c.spell(new, name)
    breaks = c.spell(_abi_type(old)) != c.spell(_abi_type(new))
    if breaks and was == now:  # The spelling is the same, so a typedef behind it has changed.
        was, now = c.spell(_abi_type(old), name), c.spell(_abi_type(new), name)
    if was != now:
        yield f"was: {was}", breaks
        yield f"now: {now}", breaks


def _compare_enums(old: c.Enum, new: c.Enum) -> Iterator[_Finding]:
    was, now = ({each.name: each.value for each in enum.members} for enum in (old, new))
    for name in was | now:
        if name not in was:
            yield f"added {name} = {now[name]!r}", False
        elif name not in now:
            yield f"removed {name} = {was[name]!r}", True
        elif was[name] != now[name]:
            yield f"{name}: {was[name]!r} -> {now[name]!r}", True


def _describe_field(field: c.Field) -> str:
    return f"{c.spell(field.type, field.name or '')} at offset {field.offset}"


class _Comparison:
    def __init__(self, old: c.Api, new: c.Api) -> None:
        self._old, self._new = ({r.name: r for r in api.all(c.Record)} for api in (old, new))

    def between(self, old: c.Declaration, new: c.Declaration) -> Iterator[_Finding]:
        match old, new:
            case c.Function(), c.Function():
                yield from _compare_types(old.signature, new.signature, new.name)
                yield from self._held_by_value(new.signature)
            case c.Typedef(), c.Typedef():
                yield from _compare_types(old.type, new.type, new.name)
            case c.Constant(), c.Constant() if old.value != new.value:
                yield f"value: {old.value!r} -> {new.value!r}", True
            case c.Enum(), c.Enum():
                yield from _compare_enums(old, new)
            case c.Record(), c.Record():
                yield from self._records(old, new)
        if new.deprecated is None and old.deprecated is not None:
            yield "no longer deprecated", False
        elif new.deprecated != old.deprecated:
            yield f"deprecated: {new.deprecated}".removesuffix(": "), False

    def _records(self, old: c.Record, new: c.Record) -> Iterator[_Finding]:
        if old.fields is None or new.fields is None:
            if old.fields != new.fields:
                yield ("now opaque", True) if new.fields is None else ("no longer opaque", False)
            return
        if old.size != new.size:
            yield f"size: {old.size} -> {new.size}", True
        was, now = ({each.name or "": each for each in record.members} for record in (old, new))
        order, new_order = [n for n in was if n in now], [n for n in now if n in was]
        if order != new_order:
            yield f"fields reordered: {', '.join(new_order)}", old.kind == "struct"
        for name in was | now:
            if name not in was:
                # A new field breaks the ABI even if it fits into padding: old code never sets it.
                yield f"added field {_describe_field(now[name])}", old.kind == "struct"
            elif name not in now:
                yield f"removed field {_describe_field(was[name])}", True
            else:
                if was[name].offset != now[name].offset:
                    yield (
                        f"moved field {name}: offset {was[name].offset} -> {now[name].offset}",
                        True,
                    )
                yield from _compare_types(was[name].type, now[name].type, name)
                yield from self._held_by_value(now[name].type)

    def _held_by_value(self, ctype: c.CType) -> Iterator[_Finding]:
        """A declaration that reads the same still breaks if a struct that it copies has changed."""
        match ctype.resolved:
            case c.Signature(result, parameters):
                for each in dict.fromkeys([result, *(each.type for each in parameters)]):
                    yield from self._held_by_value(each)
            case c.Array(item):
                yield from self._held_by_value(item)
            case c.Tag("struct" | "union" as kind, name) if name in self._old:
                if any(breaks for _, breaks in self._records(self._old[name], self._new[name])):
                    yield f"takes or gives {kind} {name} by value, whose layout changed", True
