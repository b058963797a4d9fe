"""The hazards are the ways in which llama.cpp crashes, hangs or goes silently wrong when misused.

Each has a number, and a test whose docstring says what llama.cpp itself would do. Those of
grammars are in tests/grammar.
"""

import re
from pathlib import Path


def test_every_hazard_has_a_test():
    sources = [path.read_text("utf-8") for path in Path(__file__).parents[1].glob("*/test_*.py")]
    numbers = re.findall(r"^def test_row_(\d\d)_", "\n".join(sources), re.MULTILINE)
    assert set(map(int, numbers)) == set(range(1, 75))
