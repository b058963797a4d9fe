import pytest

from pyllama.testing import assert_no_leaks
from tests.checked import bindings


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
