"""The examples that open the modules give what they say."""

import doctest

import pytest

from pyllama.generation import stops, stream
from pyllama.generation.speculation import draft_function, draft_model

MODULES = [stops, stream, draft_function, draft_model]


@pytest.mark.parametrize("module", MODULES, ids=lambda m: m.__name__)
def test_the_worked_example(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
