from contextlib import closing

import pytest

from pyllama.llama_cpp import Llama


@pytest.fixture(scope="module")
def tiny_llama(tiny_paths):
    with closing(Llama(tiny_paths["plain"], n_ctx=256, n_threads=1)) as llm:
        yield llm


@pytest.fixture
def llm(tiny_llama):
    tiny_llama.reset()
    return tiny_llama
