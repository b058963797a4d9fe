"""What the tracer needs to know of a function's instructions, on any version of CPython."""

import ctypes
import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pyllama.testing.exploration.steps import Site

_NEVER_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD"),
)


class Instruction(NamedTuple):
    name: str
    argument: Any
    text: str  # the argument as `dis` shows it, such as "+="
    depth: int  # of the value stack before it
    kept: int  # how many of those values are as the last instruction left them
    effect: int  # on the depth
    site: Site


def _effect(instruction: dis.Instruction, jump: bool = False) -> int:
    # Python 3.11 counts a call's arguments as taken by the PRECALL before it, though they are not.
    match instruction.opname:
        case "PRECALL":
            return 0
        case "CALL":
            return -1 - int(instruction.argval)
        case "RETURN_GENERATOR":
            return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType, file: str) -> dict[int, Instruction]:
    """By offset. `file` is part of the cache's key, since equal code may come from two files."""
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    index_at = {each.offset: index for index, each in enumerate(listed)}
    handlers = {each.target: each for each in bytecode.exception_entries}  # type: ignore[attr-defined]
    starts = [(0, 0), *((at, each.depth + each.lasti + 1) for at, each in handlers.items())]
    found: dict[int, Instruction] = {}
    while starts:
        offset, depth = starts.pop()
        for each in listed[index_at[offset] :]:
            if offset in found:
                break
            # An instruction with a long argument is reported at the offset of its prefix.
            if each.opname == "EXTENDED_ARG":
                continue
            line = (each.positions and each.positions.lineno) or 0
            site = Site(f"{code.co_qualname}:{code.co_firstlineno}+{offset}", file, line)
            kept = handlers[offset].depth if offset in handlers else depth
            found[offset] = Instruction(
                each.opname, each.argval, each.argrepr, depth, kept, _effect(each), site
            )
            if each.opcode in dis.hasjrel:
                starts.append((each.argval, depth + _effect(each, jump=True)))
            if each.opname.startswith(_NEVER_FALL_THROUGH):
                break
            depth += _effect(each)
            offset = listed[index_at[each.offset] + 1].offset
    return found


def local_variable(frame: FrameType, name: str, default: object) -> Any:
    """Read a variable of a running function, and leave no reference to it behind."""
    if sys.version_info >= (3, 13):
        return frame.f_locals.get(name, default)
    # Here `f_locals` is a copy that stays on the frame, and that `locals()` returns as well. It
    # would keep a deleted variable alive. And Python writes it back when the trace function
    # returns, which would undo what other threads have assigned to a closure's variables.
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or {"locals", "vars"}.intersection(code.co_names):
        return default
    copy = frame.f_locals
    value = copy.get(name, default)
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    copy.clear()
    return value
