import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pyllama import Adapter, ContextFullError, Model, Session, State, StateError
from pyllama.testing.models.llama import write_tiny_model
from tests.components import missing
from tests.generating import TOLERANCE, alone, fresh_logits, random_tokens
from tests.models import write_lora, write_model

# Saved by the first release, for `write_tiny_model(seed=0)`. Every later one must open it.
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "state-format-1.hex"

SAVE = """
import sys, pyllama
session = pyllama.Session(pyllama.Model(sys.argv[1]), 512, n_threads=1)
session.advance(range(40))
sys.stdout.buffer.write(session.save().to_bytes())
"""


def saved_by(python, path):
    return subprocess.run([python, "-c", SAVE, path], capture_output=True, check=True).stdout


def assert_continues(model, data, tokens, **params):
    with Session(model, 100, n_threads=1, **params) as session:
        session.restore(State.from_bytes(data))
        assert session.tokens == tokens
        np.testing.assert_allclose(session.logits(), fresh_logits(model, tokens), atol=TOLERANCE)
        assert session.complete(4).result().tokens == alone(model, tokens, 4)


def test_it_continues_in_another_process_with_another_n_ctx(any_tiny):
    assert_continues(any_tiny, saved_by(sys.executable, any_tiny.path), list(range(40)))


def test_it_continues_under_the_other_llama_cpp(any_tiny):
    python = os.environ.get("PYLLAMA_TEST_OTHER_PYTHON")
    if not python:
        missing("PYLLAMA_TEST_OTHER_PYTHON names no Python with pyllama on the other llama.cpp")
    assert_continues(any_tiny, saved_by(python, any_tiny.path), list(range(40)))


@pytest.mark.parametrize(
    "params", [{"type_k": "q8_0"}, {"flash_attn": False}, {"rope_freq_base": 500.0}]
)
def test_another_cache_layout_is_replayed(tiny, params):
    with Session(tiny, n_threads=1, **params) as session:
        session.advance(range(30))
        assert_continues(tiny, session.save().to_bytes(), list(range(30)), flash_attn=True)


def test_the_first_format_opens(tmp_path):
    with Model(write_tiny_model(tmp_path / "tiny.gguf")) as model:
        assert_continues(model, bytes.fromhex(FORMAT_1.read_text()), [281, 72, 105])


def test_its_size_follows_the_tokens(f16):
    cache_bytes = 64 * 30 * 2 * 192 * 2  # tokens, layers, K and V, width, bytes
    with Session(f16) as session:
        session.advance(random_tokens(0, 64))
        size = len(session.save().to_bytes())
    assert cache_bytes < size <= 1.05 * cache_bytes + 4 * f16.n_vocab


def test_a_refused_state_leaves_the_session_as_it_was(tiny, tmp_path):
    other_weights = Model(write_model(tmp_path / "other.gguf", seed=1))
    adapter = Adapter(tiny, write_lora(tmp_path / "lora.gguf", tiny.path))
    sources = [
        (Session(other_weights, n_threads=1), 5, StateError),
        (Session(tiny, n_threads=1, adapters=[adapter]), 5, StateError),
        (Session(tiny, n_threads=1), 51, ContextFullError),
    ]
    with Session(tiny, 50, n_threads=1) as session:
        session.advance([1, 2, 3])
        for source, length, error in sources:
            source.advance(range(length))
            with pytest.raises(error):
                session.restore(source.save())
        assert session.complete(4).result().tokens == alone(tiny, [1, 2, 3], 4)


def test_a_copy_keeps_adapters_that_the_caller_has_closed(tiny, tmp_path):
    with Adapter(tiny, write_lora(tmp_path / "lora.gguf", tiny.path)) as adapter:
        session = Session(tiny, n_threads=1, adapters={adapter: 0.5})
    clone = session.deep_copy()
    for each in (session, clone):
        each.advance([1, 2, 3])
    assert (session.logits() == clone.logits()).all()
    assert abs(clone.logits() - fresh_logits(tiny, [1, 2, 3])).max() > TOLERANCE
