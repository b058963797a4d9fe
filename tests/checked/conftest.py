import contextlib

import pytest

from pyllama.testing import assert_no_leaks
from tests.checked import bindings
from tests.checked.support import new_context


@pytest.fixture(scope="session")
def ctypes_module(tmp_path_factory):
    return bindings.write_ctypes_module(tmp_path_factory.mktemp("checked"))


@pytest.fixture(scope="session", params=bindings.BACKENDS)
def api(request, ctypes_module):
    return bindings.load(request.param, ctypes_module)


@pytest.fixture(autouse=True)
def _no_leaks():
    with assert_no_leaks():
        yield


@pytest.fixture
def lib(api):
    return api.lib


@pytest.fixture
def load(lib, tiny_paths):
    def load(kind="plain", **settings):
        params = lib.llama_model_default_params()
        for name, value in settings.items():
            setattr(params, name, value)
        return lib.llama_model_load_from_file(bytes(tiny_paths[kind]), params)

    return load


@pytest.fixture
def model(lib, load):
    yield (loaded := load())
    lib.llama_model_free(loaded)


@pytest.fixture
def vocab(lib, model):
    return lib.llama_model_get_vocab(model)


@pytest.fixture
def ctx(lib, model):
    yield (made := new_context(lib, model))
    lib.llama_free(made)


@pytest.fixture
def own(lib):
    """`own(handle, "llama_free")` returns the handle, and frees it after the test."""
    with contextlib.ExitStack() as stack:

        def own(handle, free):
            stack.callback(getattr(lib, free), handle)
            return handle

        yield own
