"""What the checked `ffi` allocates lives as long as a struct points to it, and no longer."""

import gc
import weakref

import numpy as np

from pyllama.checked import ffi
from pyllama.checked.binding import _backend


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
