"""C's constant expressions, with its rules for width and sign."""

import ctypes
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pycparser import c_ast

from pyllama.bindgen import scalars
from pyllama.bindgen.errors import InexpressibleError
from pyllama.bindgen.model import Address, Builtin, CType, Pointer, Tag, spell


@dataclass(frozen=True)
class Integer:
    value: int
    bits: int = 32
    unsigned: bool = False

    def with_value(self, value: int) -> "Integer":
        """An integer of the same type as this one, with `value` wrapped around to fit."""
        lowest = 0 if self.unsigned else -(1 << self.bits - 1)
        return Integer((value - lowest) % (1 << self.bits) + lowest, self.bits, self.unsigned)


Value = Integer | float | bytes | Address


class Scope(Protocol):
    values: dict[str, Value]

    def type_of(self, node: Any) -> CType: ...
    def size_and_alignment(self, ctype: CType) -> tuple[int, int]: ...


def _divide(a: int, b: int) -> int:
    if b == 0:
        raise InexpressibleError("it divides by zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda a, b: a - b * _divide(a, b),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_TESTS: dict[str, Callable[[int, int], object]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: a and b,
    "||": lambda a, b: a or b,
}
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))")
_LETTERS = {bytes([a]): bytes([b]) for a, b in zip(b"abefnrtv", b"\a\b\x1b\f\n\r\t\v", strict=True)}
_CHARACTERS = (Builtin("char"), Builtin("char", const=True))


def evaluate(node: Any, scope: Scope) -> Value:
    match node:
        case c_ast.Constant():
            return _literal(node.type, node.value)
        case c_ast.ID() if node.name in scope.values:
            return scope.values[node.name]
        case c_ast.UnaryOp(op="sizeof", expr=c_ast.Typename()):
            size, _ = scope.size_and_alignment(scope.type_of(node.expr))
            return Integer(size, 8 * scalars.POINTER_SIZE, unsigned=True)
        case c_ast.UnaryOp(op="sizeof", expr=c_ast.Constant(type="string")):
            content = _literal("string", node.expr.value)
            assert isinstance(content, bytes)
            return Integer(len(content) + 1, 8 * scalars.POINTER_SIZE, unsigned=True)
        case c_ast.UnaryOp():
            return _unary(node.op, evaluate(node.expr, scope))
        case c_ast.BinaryOp():
            return _binary(node.op, integer(node.left, scope), integer(node.right, scope))
        case c_ast.TernaryOp():
            either, other = _to_common_type(
                integer(node.iftrue, scope), integer(node.iffalse, scope)
            )
            return either if integer(node.cond, scope).value else other
        case c_ast.Cast():
            return convert(evaluate(node.expr, scope), scope.type_of(node.to_type))
    raise InexpressibleError("it is not a constant expression")


def integer(node: Any, scope: Scope) -> Integer:
    value = evaluate(node, scope)
    if not isinstance(value, Integer):
        raise InexpressibleError("it computes with something other than integers")
    return value


def convert(value: Value, ctype: CType) -> Value:
    match value, ctype.resolved:
        case Integer(number) | Address(_, number), Pointer():
            return Address(ctype, number)
        case bytes(), Pointer(target) if target.resolved in _CHARACTERS:
            return value
        case Integer(number), Tag("enum"):
            return Integer(0).with_value(number)
        case Integer(number) | float(number), Builtin("bool"):
            return Integer(int(bool(number)))
        case Integer(number) | float(number), Builtin("float" | "double" as name):
            return ctypes.c_float(number).value if name == "float" else float(number)
        case Integer(number), Builtin(name) if name in scalars.CTYPES_NAMES:
            bits = 8 * scalars.size_and_alignment(name)[0]
            converted = Integer(0, bits, scalars.is_unsigned(name)).with_value(number)
            # C promotes a narrower integer to `int` before it computes with it.
            return converted if bits >= 32 else Integer(converted.value)
    raise InexpressibleError(f"it is a constant of type {spell(ctype)}")


def _unescape(escape: re.Match[bytes]) -> bytes:
    octal, hexadecimal, letter = escape.groups()
    if letter in (b"u", b"U"):
        raise InexpressibleError("a universal character name is not supported")
    if letter:
        return _LETTERS.get(letter, letter)
    return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])


def _literal(kind: str, text: str) -> Value:
    if text[0] in "\"'":
        content = _ESCAPE.sub(_unescape, text[1:-1].encode())
        return content if kind == "string" else Integer(int.from_bytes(content, signed=True))
    if kind in ("float", "double"):
        digits = text.lower().rstrip("f")
        return convert(float.fromhex(digits) if "x" in digits else float(digits), Builtin(kind))
    if not text[0].isdigit() or kind == "long double":
        raise InexpressibleError(f"the literal {text} is not supported")
    digits = text.lower().rstrip("ul")
    suffix = text.lower()[len(digits) :]
    value = int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
    # A literal has the first type that its value fits. Without a `u`, only an octal or a
    # hexadecimal one, which starts with 0, can become unsigned.
    signs = [True] if "u" in suffix else [False, True] if digits[0] == "0" else [False]
    for bits in [64] if "l" in suffix else [32, 64]:
        for unsigned in signs:
            if value < 1 << bits - (not unsigned):
                return Integer(value, bits, unsigned)
    raise InexpressibleError(f"{text} fits no integer type")


def _unary(op: str, operand: Value) -> Value:
    match op, operand:
        case "+", Integer() | float():
            return operand
        case "-", float(number):
            return -number
        case "-" | "~", Integer(value) as typed:
            return typed.with_value(-value if op == "-" else ~value)
        case "!", Integer(value):
            return Integer(int(not value))
    raise InexpressibleError(f"the operator {op} is not supported here")


def _to_common_type(a: Integer, b: Integer) -> tuple[Integer, Integer]:
    """C's usual arithmetic conversions."""
    common = max(a, b, key=lambda each: (each.bits, each.unsigned))
    return common.with_value(a.value), common.with_value(b.value)


def _binary(op: str, a: Integer, b: Integer) -> Integer:
    if op in ("<<", ">>"):
        if not 0 <= b.value < a.bits:
            raise InexpressibleError("it shifts by more than its width")
        return a.with_value(a.value << b.value if op == "<<" else a.value >> b.value)
    a, b = _to_common_type(a, b)
    if op in _TESTS:
        return Integer(int(bool(_TESTS[op](a.value, b.value))))
    return a.with_value(_ARITHMETIC[op](a.value, b.value))
