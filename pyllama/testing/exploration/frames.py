"""Follows one call, instruction by instruction, and notes what each reads and writes.

Python tells a trace function which instruction is next, but not the values that it works on. So we
keep a copy of the value stack, with the values that we can find without running any code. For
`self.jobs[key] = job`, we push `job`, `self`, then `self.jobs` in place of `self`, and `key`. At
the store we therefore know the dict and the key. Any other value is `NEW` or `UNKNOWN`.
"""

import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from pyllama.testing.exploration import values
from pyllama.testing.exploration.bytecode import Instruction, instructions_of, local_variable
from pyllama.testing.exploration.effects import READ, WRITE, Effects, has_hidden_state
from pyllama.testing.exploration.steps import UNSURE, Access, Kind, Site
from pyllama.testing.exploration.values import NEW, UNKNOWN, Operand

_NO_CALLEE = Operand(None, "NULL")  # the filler that CPython pushes beside a function
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scheduler(Protocol):
    effects: Effects

    def is_recording(self) -> bool: ...
    def step(self, site: Site) -> None: ...
    def touch(self, *accesses: Access) -> None: ...
    def abandon(self, why: str, is_uncontrolled: bool) -> None: ...


class TracedFrame:
    """The trace function of one call. A method for each kind of instruction follows its work."""

    def __init__(self, scheduler: Scheduler, code: CodeType, takes_steps: bool) -> None:
        self.takes_steps = takes_steps  # or else adds its accesses to the current one
        self.scheduler, self._effects = scheduler, scheduler.effects
        self._instructions = instructions_of(code, code.co_filename)
        self._stack: list[Operand] = []
        self._locals: dict[str, Operand] = {}
        self._has_closures = False
        self._callee: CodeType | None = None  # what the current instruction calls directly
        self.accesses: list[Access] = []  # of the current instruction
        self._caller: TracedFrame | None = None  # if that called this one directly
        self._on_return: list[Access] = []
        self._thread_local: tuple[object, str, int] | None = None

    def enter(self, frame: FrameType) -> None:
        """Note what called this frame, or resumed it."""
        outer = frame.f_back
        while outer and type(outer.f_trace) is not TracedFrame:
            outer = outer.f_back
        caller = outer.f_trace if outer else None
        self._caller, self._on_return = None, []
        if isinstance(caller, TracedFrame):
            is_direct = outer is frame.f_back and caller.is_calling(frame)
            if is_direct and (caller.takes_steps or not self.takes_steps):
                self._caller = caller
            elif self.takes_steps:
                # Code that is not traced lies between, such as `lru_cache`. It may do its work
                # after this frame has returned, so the return has its accesses once more.
                self._on_return = caller.accesses

    def is_calling(self, frame: FrameType) -> bool:
        """Whether what `frame` returns is the result of the current instruction."""
        return self._callee is frame.f_code and not frame.f_code.co_flags & _RESUMABLE

    def take_result(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and (stack := self._stack):
            stack[-1 - (stack[-1] is _NO_CALLEE)] = Operand(value, frame.f_code.co_name)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            _stop_reporting(frame)
            self._locals.clear()
            if caller := self._caller:
                self._caller = None
                caller.take_result(frame, event, argument)
        elif event == "exception":
            self._thread_local = None
        elif instruction := self._instructions.get(frame.f_lasti):
            stack = self._stack
            if len(stack) != instruction.kept or instruction.kept != instruction.depth:
                del stack[instruction.kept :]
                stack += [UNKNOWN] * (instruction.depth - len(stack))
            if self._thread_local:
                self._look_into_thread_local(*self._thread_local)
            try:
                _handler(instruction.name)(self, frame, instruction)
            except BaseException as error:
                for outer, _ in traceback.walk_stack(frame):
                    _stop_reporting(outer)
                if isinstance(error, Exception):  # It is ours, and not the traced code's.
                    why = f"the tracer cannot follow {instruction}:\n{traceback.format_exc()}"
                    self.scheduler.abandon(why, is_uncontrolled=True)
                raise
        return self

    def _step(
        self, instruction: Instruction, find: Callable[..., list[Access]], *args: Any
    ) -> None:
        """Let the scheduler run others first if it will, and then note the accesses."""
        self._callee, self.accesses = None, []
        if self.scheduler.is_recording():
            if self.takes_steps:
                self.scheduler.step(instruction.site)
            self._note(find(*args))

    def _note(self, accesses: list[Access]) -> None:
        if not self.takes_steps:  # They would mean nothing in a report, and need no guesses.
            accesses = [each._replace(name="") for each in accesses if each is not UNSURE]
        self.accesses = accesses
        self.scheduler.touch(*accesses)

    def _look_into_thread_local(self, local: object, name: str, position: int) -> None:
        """This follows the instruction, since a thread's first look runs the class's `__init__`."""
        self._thread_local = None
        self._stack[position] = values.attribute_value(local, name)

    def _take(self, count: int) -> list[Operand]:
        start = len(self._stack) - count
        taken = self._stack[start:]
        del self._stack[start:]
        return taken

    def _produce(self, frame: FrameType, instruction: Instruction) -> None:
        del self._stack[instruction.depth + min(instruction.effect, 1) - 1 :]

    def _make(self, frame: FrameType, instruction: Instruction) -> None:
        self._produce(frame, instruction)
        self._stack.append(NEW)

    def _nothing(self, frame: FrameType, instruction: Instruction) -> None:
        pass

    def _push_null(self, frame: FrameType, instruction: Instruction) -> None:
        self._stack.append(_NO_CALLEE)

    def _constant(self, frame: FrameType, instruction: Instruction) -> None:
        self._stack.append(Operand(instruction.argument, "..."))

    def _copy(self, frame: FrameType, instruction: Instruction) -> None:
        self._stack.append(self._stack[-instruction.argument])

    def _swap(self, frame: FrameType, instruction: Instruction) -> None:
        stack, other = self._stack, -instruction.argument
        stack[-1], stack[other] = stack[other], stack[-1]

    def _make_function(self, frame: FrameType, instruction: Instruction) -> None:
        self._has_closures = True
        self._make(frame, instruction)

    def _local(self, frame: FrameType, instruction: Instruction) -> None:
        """Newer versions join two of these into one instruction, such as STORE_FAST_LOAD_FAST."""
        names = instruction.argument
        names = names if type(names) is tuple else (names,)
        if not instruction.name.startswith("LOAD_FAST") or instruction.name.endswith("CLEAR"):
            for name in names:
                self._locals.pop(name, None)
            if instruction.name.endswith("LOAD_FAST") and names[0] != names[1]:
                self._stack[-1] = self._variable(frame, names[1])
            elif instruction.name.endswith("LOAD_FAST"):
                self._stack[-1] = self._stack[-1]._replace(name=names[1])
            return
        for name in names:
            if name not in self._locals:
                self._locals[name] = self._variable(frame, name)
            self._stack.append(self._locals[name])
        if frame.f_code.co_cellvars or frame.f_code.co_freevars:
            # From Python 3.13 on, this also loads the cells for a closure. Others may change those.
            for name in set(names) & {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}:
                del self._locals[name]

    @staticmethod
    def _variable(frame: FrameType, name: str) -> Operand:
        return Operand(
            local_variable(frame, name, UNKNOWN.value), name.replace(".0", "the iterable")
        )

    def _closure_variable(self, frame: FrameType, instruction: Instruction) -> None:
        """Python does not show the cell, so all variables of one name in one file count as one."""
        name, is_load = instruction.argument, instruction.name == "LOAD_DEREF"
        if self._has_closures or name not in frame.f_code.co_cellvars:
            access = Access(
                ("closures", instruction.site.file), name, READ if is_load else WRITE, name
            )
            self._step(instruction, lambda: [access])
        if is_load:
            self._stack.append(self._variable(frame, name))

    def _global(self, frame: FrameType, instruction: Instruction) -> None:
        name, is_load = instruction.argument, instruction.name == "LOAD_GLOBAL"
        module = frame.f_globals.get("__name__")
        access = Effects.variable(module, name, READ if is_load else WRITE)
        self._step(instruction, lambda: [access])
        if is_load:
            value = frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN.value))
            if instruction.effect == 2:
                self._stack.append(_NO_CALLEE)
            self._stack.append(Operand(value, name))

    def _load_attribute(self, frame: FrameType, instruction: Instruction) -> None:
        owner, name = self._stack.pop(), instruction.argument
        if instruction.name == "LOAD_SUPER_ATTR":
            owner = _super(self._take(2)[1].value, owner.value)
        self._step(instruction, self._effects.attribute, owner.value, name, READ)
        if issubclass(type(owner.value), threading.local):
            self._thread_local = owner.value, name, len(self._stack)
            return
        is_new_method = owner is NEW and instruction.effect == 1
        value = NEW if is_new_method else values.attribute_value(owner.value, name)
        if type(found := values.class_attribute(owner.value, name)[1]) is property:
            self._callee = values.code_of(found.fget)
        elif inspect.isroutine(found) and value is not UNKNOWN:
            value = Operand(value.value, owner.name)  # A call of a method is about its object.
        self._stack += [value, _NO_CALLEE][
            : instruction.depth + instruction.effect - len(self._stack)
        ]

    def _store_attribute(self, frame: FrameType, instruction: Instruction) -> None:
        *stored, owner = (each.value for each in self._take(-instruction.effect))

        def accesses() -> list[Access]:
            if issubclass(type(owner), threading.local):
                return []
            old = values.attribute_value(owner, instruction.argument)
            is_same = old is not UNKNOWN and stored and stored[0] is old.value
            kind = Kind.REWRITE if is_same else WRITE
            return self._effects.attribute(owner, instruction.argument, kind)

        self._step(instruction, accesses)

    def _load_item(self, frame: FrameType, instruction: Instruction) -> None:
        container, key = self._take(2)
        self._step(instruction, self._effects.item, container, key, READ)
        self._callee = values.code_of(values.class_attribute(container.value, "__getitem__")[1])
        self._stack.append(values.item_value(container, key))

    def _store_item(self, frame: FrameType, instruction: Instruction) -> None:
        *_, container, key = self._take(-instruction.effect)
        if instruction.name == "DELETE_SUBSCR" and type(container.value) is list:
            key = UNKNOWN  # The later items move.
        self._step(instruction, self._effects.item, container, key, WRITE)

    def _store_slice(self, frame: FrameType, instruction: Instruction) -> None:
        self._step(instruction, self._effects.whole, self._take(4)[1], WRITE)

    def _contains(self, frame: FrameType, instruction: Instruction) -> None:
        key, container = self._take(2)
        is_dict = type(container.value) in (dict, set)
        self._step(instruction, self._effects.item, container, key if is_dict else UNKNOWN, READ)
        self._stack.append(NEW)

    def _operator(self, frame: FrameType, instruction: Instruction) -> None:
        if instruction.text == "[]":  # from Python 3.14 on
            self._load_item(frame, instruction)
        elif instruction.name == "BINARY_OP" and instruction.text.endswith("="):
            left, right = self._take(2)
            self._touch(instruction, right, written=left)
            self._stack.append(left if has_hidden_state(left.value) else NEW)
        else:
            self._touch(instruction, *self._take(1 - instruction.effect))
            self._stack.append(NEW)

    def _inspect_top(self, frame: FrameType, instruction: Instruction) -> None:
        operand = self._stack.pop()
        if operand is not UNKNOWN or instruction.name != "GET_AWAITABLE":  # mostly a new coroutine
            self._touch(instruction, operand)

    def _test(self, frame: FrameType, instruction: Instruction) -> None:
        """`if x` or `not x`. `if x is None` comes here too, but does not look inside `x`."""
        operand, self._callee, self.accesses = self._stack.pop(), None, []
        if _may_change_unseen(operand) and not instruction.name.endswith("NONE"):
            self._step(instruction, self._effects.truth, operand)
        if not instruction.effect:
            self._stack.append(NEW)

    def _iterate(self, frame: FrameType, instruction: Instruction) -> None:
        """The container stays on our stack in place of its iterator, so each round reads it."""
        self._touch(instruction, self._stack[-1])
        if self._stack[-1] is not UNKNOWN and not has_hidden_state(self._stack[-1].value):
            self._stack[-1] = NEW

    def _touch(self, instruction: Instruction, *read: Operand, written: Operand = NEW) -> None:
        def accesses() -> list[Access]:
            found = [access for each in read for access in self._effects.whole(each, READ)]
            return found + self._effects.whole(written, WRITE)

        self._callee, self.accesses = None, []
        if any(map(_may_change_unseen, (*read, written))):
            self._step(instruction, accesses)

    def _with(self, frame: FrameType, instruction: Instruction) -> None:
        manager = self._stack.pop()
        self._step(instruction, self._effects.whole, manager, WRITE)
        methods = {"BEFORE_WITH": "__exit__", "BEFORE_ASYNC_WITH": "__aexit__"}
        name = methods.get(instruction.name, instruction.text)
        self._stack.append(values.attribute_value(manager.value, name)._replace(name=manager.name))

    def _match(self, frame: FrameType, instruction: Instruction) -> None:
        self._step(instruction, lambda: [UNSURE])
        if instruction.name == "MATCH_CLASS":  # The others leave the subject where it is.
            self._produce(frame, instruction)

    def _resume(self, frame: FrameType, instruction: Instruction) -> None:
        """An `await`, a `yield from`, or the `__exit__` after an exception."""
        source = self._stack[-2] if frame.f_code.co_flags & inspect.CO_GENERATOR else NEW
        self._step(instruction, self._effects.whole, source, READ)
        self._produce(frame, instruction)

    def _call(self, frame: FrameType, instruction: Instruction) -> None:
        first, second, *arguments = self._take(1 - instruction.effect)
        callee = second if first is _NO_CALLEE else first
        if instruction.name == "CALL_FUNCTION_EX":
            packed = arguments[0]
            self._step(instruction, self._effects.whole, packed, READ)
            is_listed = type(packed.value) in (tuple, list)
            arguments = (
                [Operand(it, packed.name) for it in packed.value] if is_listed else [UNKNOWN]
            )
        else:
            self._step(instruction, lambda: [])
        self._callee, result = values.code_of(callee.value), UNKNOWN
        if callee.value is super:
            code = frame.f_code
            names = () if arguments else ("__class__", *code.co_varnames[:1])
            given = arguments or [self._variable(frame, name) for name in names]
            result = _super(given[0].value, given[-1].value)
        elif not values.is_traced(callee.value) and self.scheduler.is_recording():
            accesses, result = self._effects.call(callee, arguments)
            self._note(accesses)
        self._stack.append(result)

    def _leave(self, frame: FrameType, instruction: Instruction) -> None:
        if not self._caller:
            self._step(instruction, lambda: self._on_return)
        if instruction.name == "YIELD_VALUE":
            self._stack.pop()
        else:
            self._stack.clear()


def _may_change_unseen(operand: Operand) -> bool:
    return operand is UNKNOWN or has_hidden_state(operand.value)


def _stop_reporting(frame: FrameType) -> None:
    # Python 3.12 crashes in a frame that asks for instructions on a thread that is not traced: a
    # generator that goes on elsewhere, or any frame once its trace function has raised. On later
    # versions, this would also end the reports of other threads that are in the same function.
    if sys.version_info < (3, 13):
        frame.f_trace_opcodes = False


def _super(cls: Any, instance: object) -> Operand:
    is_valid = issubclass(type(cls), type) and cls in type(instance).__mro__
    return Operand(super(cls, instance), "self") if is_valid else UNKNOWN


# The first entry with a prefix of an instruction's name names the method that follows it.
_HANDLERS: dict[tuple[str, ...], str] = {
    ("LOAD_FAST", "STORE_FAST", "DELETE_FAST"): "_local",
    ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"): "_closure_variable",
    ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"): "_global",
    ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"): "_load_attribute",
    ("STORE_ATTR", "DELETE_ATTR"): "_store_attribute",
    ("BINARY_SUBSCR",): "_load_item",
    ("STORE_SUBSCR", "DELETE_SUBSCR"): "_store_item",
    ("STORE_SLICE",): "_store_slice",
    ("CONTAINS_OP",): "_contains",
    ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT"): "_test",
    ("BINARY_", "COMPARE_OP", "FORMAT_", "CONVERT_VALUE", "UNARY_"): "_operator",
    ("UNPACK_", "LIST_EXTEND", "SET_UPDATE", "DICT_", "GET_AWAITABLE"): "_inspect_top",
    ("GET_ITER", "GET_YIELD_FROM_ITER", "FOR_ITER"): "_iterate",
    ("MATCH_", "GET_LEN"): "_match",
    ("BUILD_", "IS_OP", "SET_FUNCTION_ATTRIBUTE"): "_make",
    ("BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL"): "_with",
    ("SEND", "WITH_EXCEPT_START"): "_resume",
    ("CALL_INTRINSIC",): "_produce",
    ("CALL",): "_call",
    ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"): "_leave",
    ("LOAD_CONST", "LOAD_SMALL_INT"): "_constant",
    ("MAKE_FUNCTION",): "_make_function",
    ("PUSH_NULL",): "_push_null",
    ("SWAP",): "_swap",
    ("STORE_", "DELETE_", "POP_", "JUMP", "NO", "KW_NAMES", "PRECALL", "RESUME"): "_nothing",
    ("END_FOR", "COPY_FREE_VARS", "MAKE_CELL", "RERAISE", "RAISE"): "_nothing",
    ("LIST_APPEND", "SET_ADD", "MAP_ADD"): "_nothing",
    ("COPY",): "_copy",
    ("",): "_produce",
}


@functools.cache
def _handler(name: str) -> Callable[[TracedFrame, FrameType, Instruction], None]:
    method = next(each for prefixes, each in _HANDLERS.items() if name.startswith(prefixes))
    return getattr(TracedFrame, method)  # type: ignore[no-any-return]
