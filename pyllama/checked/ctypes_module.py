"""Puts the checks into a module that was generated with `--checked`, as its last step."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pyllama._support.system import openmp
from pyllama.checked.buffers import Buffer, kind_of
from pyllama.checked.checks import Checks
from pyllama.checked.ctypes_backend import CtypesBackend
from pyllama.checked.ctypes_objects import RECORDS, Function, Pointer, check_fits, is_python_buffer
from pyllama.checked.facts import read_table
from pyllama.checked.views import plain


def install(module: dict[str, Any], text: str) -> Callable[[Any], Any]:
    """Replace the functions of a generated module by checked ones, and return its `bare`."""
    table = read_table(text, "Generate this module again.")
    unchecked = SimpleNamespace(**module)
    backend = CtypesBackend(module, table.on_error)
    checks = Checks(backend, table, functools.partial(getattr, unchecked))
    module.update({name: checks.wrap(name) for name in table.functions if name in module})
    for each in list(module.values()):
        if isinstance(each, type) and issubclass(each, RECORDS) and "_fields_" in vars(each):
            _check_assignments(each, backend)
    openmp.end_workers_before_each_fork()
    return checks.bare


def _check_assignments(record: Any, backend: CtypesBackend) -> None:
    """Give a field of this struct the treatment that an argument of its type gets."""
    types, assign = {name: ctype for name, ctype, *_ in record._fields_}, record.__setattr__

    def __setattr__(self: Any, name: str, value: Any) -> None:
        check_fits(ctype := types.get(name, object), value, name)
        if issubclass(ctype, Function):
            value = backend.callback(value, ctype)
        elif issubclass(ctype, Pointer) and is_python_buffer(value := backend.origin(value)):
            size, format_ = backend.item_size(ctype), memoryview((ctype._type_ * 1)()).format
            value = Buffer(backend, ctype, name, kind_of(format_), size, False, True, None).convert(
                value
            )
        assign(self, name, plain(value))

    record.__setattr__ = __setattr__
