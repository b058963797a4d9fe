"""The checked API through each back end, with one way to spell what differs."""

import ctypes
import importlib.util
from types import SimpleNamespace

import pytest

from pyllama import bindgen, checked
from pyllama.raw import build
from pyllama.testing import assert_no_leaks


def _cffi():
    ffi, lib = checked.ffi, checked.lib
    return SimpleNamespace(
        lib=lib,
        send=checked.send,
        reclaim=checked.reclaim,
        bare=checked.bare,
        null=ffi.NULL,
        pointer=lambda address: ffi.cast("void *", address),
        copy=lambda pointer: ffi.cast(ffi.typeof(pointer), pointer),
        tokens=lambda *ids: ffi.new("llama_token[]", ids),
        adapters=lambda *items: ffi.new("struct llama_adapter_lora *[]", items),
        floats=lambda *values: ffi.new("float[]", values),
        abort_callback=ffi.callback("ggml_abort_callback"),
    )


def _ctypes(folder):
    path = folder / "checked_llama.py"
    path.write_text(bindgen.generate(build.prefix, "ctypes", checked=True).text, "utf-8")
    spec = importlib.util.spec_from_file_location("checked_llama", path)
    spec.loader.exec_module(lib := importlib.util.module_from_spec(spec))
    return SimpleNamespace(
        lib=lib,
        send=lib.send,
        reclaim=lib.reclaim,
        bare=lib.bare,
        null=None,
        pointer=lambda address: ctypes.cast(address, ctypes.POINTER(ctypes.c_char)),
        copy=lambda pointer: type(pointer).from_buffer_copy(pointer),
        tokens=lambda *ids: (lib.llama_token * len(ids))(*ids),
        adapters=lambda *items: (lib.llama_adapter_lora_p * len(items))(*items),
        floats=lambda *values: (ctypes.c_float * len(values))(*values),
        abort_callback=lib.ggml_abort_callback,
    )


@pytest.fixture(scope="session", params=["cffi", "ctypes"])
def api(request, tmp_path_factory):
    return _cffi() if request.param == "cffi" else _ctypes(tmp_path_factory.mktemp("checked"))


@pytest.fixture(autouse=True)
def _no_leaks():
    with assert_no_leaks():
        yield
