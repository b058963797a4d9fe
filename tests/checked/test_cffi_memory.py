"""What the checked `ffi` allocates lives as long as a struct points to it, and no longer."""

import gc
import weakref

import numpy as np

from pyllama import raw
from pyllama.checked import ffi
from pyllama.checked.binding import _backend
from pyllama.checked.cffi_heap import Allocation


class Tracked(bytearray):
    """A buffer whose end can be seen."""


def collect():
    ffi.new("char[]", 2**20)


def test_a_buffer_lives_while_a_struct_points_into_it():
    message, text = ffi.new("llama_chat_message *"), Tracked(b"hello\0")
    array, is_alive = ffi.from_buffer(text), weakref.ref(text)
    message.content = array + 1
    del text, array
    collect()
    assert is_alive() and ffi.string(message.content) == b"ello"
    message.content = ffi.NULL
    collect()
    assert is_alive() is None


def test_what_only_dropped_structs_point_to_is_freed_even_in_a_cycle():
    one, other, data = ffi.new("void *[2]"), ffi.new("void *[2]"), np.zeros(4)
    one[0], other[0], other[1] = other, one, ffi.from_buffer(data)
    is_alive = weakref.ref(data)
    del other, data
    collect()
    assert is_alive() is not None
    del one
    collect()
    assert is_alive() is None


def test_a_handle_and_a_callback_go_as_soon_as_nothing_has_them():
    def function(_):
        return False

    is_alive = weakref.ref(function)
    made = ffi.new_handle(function), ffi.callback("ggml_abort_callback", function)
    assert ffi.from_handle(made[0]) is function
    del function, made
    assert is_alive() is None


def test_a_bytearray_can_grow_again_after_its_array_is_dropped():
    data = bytearray(4)
    with ffi.from_buffer(data) as array:
        array[0] = b"a"
    data += b"b"
    assert data == b"a\0\0\0b"


def test_a_python_buffer_that_c_was_given_may_end_in_a_cycle():
    for _ in range(3):
        data = np.zeros(4, np.int32)
        cycle, is_alive = (
            [_backend.from_memory(memoryview(data), ffi.typeof("int *"))],
            weakref.ref(data),
        )
        cycle.append(cycle)
        del cycle, data
        gc.collect()
        assert is_alive() is None


def test_an_object_that_holds_its_own_callback_is_collected_with_its_array_intact():
    seen = []

    class Holder:
        def __init__(self):
            self.callback, self.handle = (
                ffi.callback("bool(void *)", self.call),
                ffi.new_handle(self),
            )
            self.array = ffi.new("int32_t[]", [5] * 100_000)

        def call(self, _):
            return False

        def __del__(self):
            seen.append(
                (len([ffi.new("int32_t[]", [7] * 100_000) for _ in range(3)]), self.array[9])
            )

    Holder()
    gc.collect()
    assert seen == [(3, 5)]


def test_a_struct_that_another_thread_makes_during_a_collection_keeps_its_text(monkeypatch):
    text, made = [ffi.new("char[]", b"A" * 3000)], []
    count = Allocation.count

    def count_after_a_switch(allocation):
        if text:  # The collector has listed the allocations, and the other thread runs now.
            made.append(raw.ffi.new("llama_chat_message *", {"content": text.pop()})[0])
            _backend.track(made[0])
        return count(allocation)

    monkeypatch.setattr(Allocation, "count", count_after_a_switch)
    collect()
    junk = [ffi.new("char[]", b"Z" * 3000) for _ in range(4)]
    assert ffi.string(made[0].content) == b"A" * 3000 != ffi.string(junk[0])


def test_a_buffers_length_is_known_in_a_struct_and_behind_a_pointer():
    data = np.zeros(4, np.int32)
    batch = ffi.new("llama_batch *", {"token": (pointer := ffi.from_buffer("int32_t *", data))})[0]
    assert _backend.size(pointer) == _backend.size(batch.token) == 16
