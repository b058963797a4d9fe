"""Every handle argument of every function in the headers is checked before C is entered.

The handles point nowhere and all other arguments are junk, so the binding itself would refuse
the call with another error.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from pyllama import ClosedError, WrongThreadError
from pyllama.bindgen import model as c
from pyllama.bindgen import read_headers
from pyllama.bindgen.emit_checks import emit_rules, unchecked_types
from pyllama.bindgen.handles import CLEARS, HANDLE_TYPES, MOVES
from pyllama.checked.pointee import Owned, register
from pyllama.raw import build
from tests.core.sampling.llama_chain import IS_PINNED

SHARED = {"llama_model", "llama_vocab", "llama_adapter_lora"}


@functools.cache
def headers():
    return read_headers(build.prefix)


def handle_type(parameter):
    match parameter.type.resolved:
        case c.Pointer(target) if isinstance(tag := target.resolved, c.Tag):
            return tag.name if tag.name in HANDLE_TYPES else None


def handle_arguments(lib):
    for function in headers().all(c.Function):
        kinds = [handle_type(each) for each in function.signature.parameters]
        for position, kind in enumerate(kinds):
            if kind and hasattr(lib, function.name):
                yield function.name, kinds, position


def stand_ins(api, made):
    pointers = {}
    for kind in HANDLE_TYPES:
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
    assert refusals(api, bad, good, ClosedError, HANDLE_TYPES) > 700
    for each in live:
        each.free()


def test_another_threads_handle_is_refused(api):
    theirs, ours = [], []
    with ThreadPoolExecutor(1) as other:
        bad, good = other.submit(stand_ins, api, theirs).result(), stand_ins(api, ours)
        assert refusals(api, bad, good, WrongThreadError, HANDLE_TYPES.keys() - SHARED) > 600
        other.submit(lambda: [each.free() for each in theirs]).result()
    for each in ours:
        each.free()


@pytest.mark.skipif(not IS_PINNED, reason="another llama.cpp has other types")
def test_the_table_knows_the_pinned_headers():
    unchecked = {each.name for each in unchecked_types(headers())}
    never_freed = {"ggml_backend_buffer_type", "ggml_backend_device", "ggml_backend_reg"}
    assert unchecked == {"ggml_object", *never_freed}
    assert {*HANDLE_TYPES, *MOVES, *CLEARS} <= {each.name for each in headers().declarations}


def test_a_type_that_the_table_lacks_is_reported_and_passed_through():
    location = c.Location("llama.h", 1)
    taken = c.Parameter("it", c.Pointer(c.Tag("struct", "llama_novel")))
    added = (
        c.Record(name="llama_novel", location=location, kind="struct"),
        c.Function(
            name="llama_novel_free",
            location=location,
            signature=c.Signature(c.Builtin("void"), (taken,)),
        ),
    )
    newer = replace(headers(), declarations=headers().declarations + added)
    assert "llama_novel" in [each.name for each in unchecked_types(newer)]
    assert emit_rules(newer) == emit_rules(headers())
