"""Every handle argument of every function in the headers is checked before C is entered.

The handles point nowhere and all other arguments are junk, so the binding itself would refuse
the call with another error.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama import ClosedError, WrongThreadError
from pyllama.bindgen import model as c
from pyllama.bindgen import read_headers
from pyllama.bindgen.checks.matching import Matches
from pyllama.bindgen.checks.syntax import LLAMA_RULES, read_rules
from pyllama.checked.pointee import Owned, register
from pyllama.raw import build

SHARED = {"llama_model", "llama_vocab", "llama_adapter_lora"}


@functools.cache
def headers():
    return read_headers(build.prefix)


@functools.cache
def handle_types():
    return set(Matches(headers(), read_rules(LLAMA_RULES)).handles)


def handle_type(parameter):
    match parameter.type.resolved:
        case c.Pointer(target) if isinstance(tag := target.resolved, c.Tag):
            return tag.name if tag.name in handle_types() else None


def handle_arguments(lib):
    for function in headers().all(c.Function):
        kinds = [handle_type(each) for each in function.signature.parameters]
        for position, kind in enumerate(kinds):
            if kind and hasattr(lib, function.name):
                yield function.name, kinds, position


def stand_ins(api, made):
    pointers = {}
    for kind in handle_types():
        made.append(Owned(kind, kind in SHARED, object))
        register(pointers.setdefault(kind, api.pointer(8)), made[-1])
    return pointers


def refusals(api, bad, good, error, kinds_tried):
    count = 0
    for name, kinds, position in handle_arguments(api.lib):
        if kinds[position] in kinds_tried:
            arguments = [good.get(kind, object()) for kind in kinds]
            arguments[position] = bad[kinds[position]]
            with pytest.raises(error, match=f"^{name}: this {kinds[position]} "):
                getattr(api.lib, name)(*arguments)
            count += 1
    return count


def test_a_freed_handle_is_refused(api):
    freed, live = [], []
    bad, good = stand_ins(api, freed), stand_ins(api, live)
    for each in freed:
        each.free()
    assert refusals(api, bad, good, ClosedError, handle_types()) > 700
    for each in live:
        each.free()


def test_another_threads_handle_is_refused(api):
    theirs, ours = [], []
    with ThreadPoolExecutor(1) as other:
        bad, good = other.submit(stand_ins, api, theirs).result(), stand_ins(api, ours)
        assert refusals(api, bad, good, WrongThreadError, handle_types() - SHARED) > 600
        other.submit(lambda: [each.free() for each in theirs]).result()
    for each in ours:
        each.free()
