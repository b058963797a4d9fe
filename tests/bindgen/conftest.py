import pytest

from pyllama import bindgen
from tests.bindgen.support import make_prefix, other_prefix_path


@pytest.fixture(scope="session")
def prefix():
    """The llama.cpp that the installed pyllama is bound to."""
    from pyllama.raw import build

    return build.prefix


@pytest.fixture(scope="session")
def other_prefix():
    return other_prefix_path()


@pytest.fixture(scope="session")
def api(prefix):
    return bindgen.read_headers(prefix)


@pytest.fixture(scope="session")
def ctypes_module(prefix, tmp_path_factory):
    """The path of a module `llama`, generated for `prefix`."""
    path = tmp_path_factory.mktemp("ctypes") / "llama.py"
    path.write_text(bindgen.generate(prefix, "ctypes").text, "utf-8")
    return path


@pytest.fixture
def read(tmp_path):
    """Gives the model of a llama.h with this text."""
    folders = (tmp_path / str(number) for number in range(100))
    return lambda header: bindgen.read_headers(make_prefix(next(folders), header))
