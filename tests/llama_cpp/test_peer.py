"""The same programs on llama-cpp-python itself and on `pyllama.llama_cpp`."""

import json
import subprocess
from pathlib import Path

import pytest

from pyllama import llama_cpp
from tests.components import missing
from tests.llama_cpp import programs

PEER = Path(__file__).parents[2] / ".cache/peer/bin/python"

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def paths(f16_path, minilm_path):
    yield str(f16_path), str(minilm_path)
    programs._loaded.cache_clear()


@pytest.fixture(scope="module")
def expected(paths):
    if not PEER.exists():
        missing("llama-cpp-python is not in .cache/peer; run `make test-peer`")
    command = [PEER, "-I", programs.__file__, *paths]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=0.03) if isinstance(value, float) else value


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_program_sees_the_same(name, paths, expected):
    assert programs.as_json(programs.PROGRAMS[name](llama_cpp, *paths)) == approximately(
        expected[name]
    )
