"""What the code for a function and the code for a struct are both made of."""

from pyllama.bindgen import model as c
from pyllama.bindgen import scalars
from pyllama.bindgen.checks.matching import (
    Matches,
)
from pyllama.bindgen.checks.syntax import Rule
from pyllama.bindgen.python_text import python_type


def integer_range(ctype: c.CType) -> tuple[int, int] | None:
    """The least and the greatest value of an integer type, or None for any other type."""
    if python_type(ctype) != "int":
        return None
    if not isinstance(resolved := ctype.resolved, c.Builtin):
        return -(2**31), 2**32 - 1  # An enum is signed or not, as its values require.
    name = resolved.name
    count = 256 ** scalars.size_and_alignment(name)[0]
    return (0, count - 1) if scalars.is_unsigned(name) else (-count // 2, count // 2 - 1)


def enum_check(matches: Matches, ctype: c.CType, with_count: bool) -> tuple[str, str] | None:
    """The source of the set of an enum's values, and its name. Flags are left alone."""
    if not (isinstance(tag := ctype.resolved, c.Tag) and tag.kind == "enum"):
        return None
    members = matches.enums[tag.name].members
    numbers = (m.value for m in members if with_count or not m.name.endswith("_COUNT"))
    values = {value for value in numbers if isinstance(value, int)}
    is_flags = len(values - {0}) > 2 and all(value.bit_count() <= 1 for value in values)
    return None if is_flags or not values else (f"{{{str(sorted(values))[1:-1]}}}", tag.name)


def item_of(matches: Matches, target: c.CType) -> tuple[str, int]:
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
            return "struct", item_of(matches, item.resolved)[1] * length
    return "pointer", scalars.POINTER_SIZE


def lengths_by(rules: list[Rule]) -> dict[str, str]:
    return {name: rule.expression for rule in rules if rule.verb == "length" for name in rule.names}


def condition(rule: Rule, variables: list[str]) -> str:
    """The statement for a `require` or a `check`. A bare pointer that it mentions waives it."""
    mentioned = [name for name in variables if name in rule.mentions]
    if rule.verb == "check":
        return f"if _why := ({rule.expression}): _refuse(_why, {', '.join(mentioned)})"
    values = ", ".join(f"{name}={name}" for name in mentioned)
    message = rule.message or f"_describe({rule.expression!r}, {values})"
    return f"if not ({rule.expression}): _refuse({message}, {', '.join(mentioned)})"


def define(name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n ".join([f"def {name}({', '.join(parameters)}):", *lines])
