"""examples/transcribe_whisper.py hears the words, and its rules catch what would crash.

`make test-whisper` gives these a process of their own. Otherwise whisper.cpp would get the ggml of
a llama.cpp that is already loaded, unless that is the bundled one.
"""

import gc
import re
import runpy
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pyllama import ClosedError, WrongThreadError
from tests.components import require_program, whisper_model, whisper_prefix

pytestmark = pytest.mark.whisper

EXAMPLE = Path(__file__).parent.parent / "examples/transcribe_whisper.py"
WORDS = "good morning how are you today"


def words_of(text):
    return " ".join(re.findall("[a-z]+", text.lower()))


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    command = [require_program("espeak-ng"), "-v", "en-us", "-s", "140", "-w", path]
    subprocess.run([*command, "Good morning, how are you today?"], check=True)
    return path


def test_the_words_come_out_with_no_native_module(speech, monkeypatch, tmp_path):
    (tmp_path / "_pyllama_native.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, EXAMPLE, whisper_prefix(), whisper_model(), speech]
    start, text = subprocess.check_output(command, text=True).split(" s ", 1)
    assert (float(start), words_of(text)) == (0, WORDS)


@pytest.fixture(scope="module")
def whisper():
    module = runpy.run_path(EXAMPLE)["bind"](whisper_prefix())
    module.whisper_log_set(module.ggml_log_callback(lambda level, text, user_data: None), None)
    return module


@pytest.fixture(scope="module")
def samples(whisper, speech):
    return runpy.run_path(EXAMPLE)["read_samples"](speech, whisper.WHISPER_SAMPLE_RATE)


def load(whisper):
    path = bytes(whisper_model())
    defaults = whisper.whisper_context_default_params()
    return whisper.whisper_init_from_file_with_params(path, defaults)


@pytest.fixture
def ctx(whisper):
    yield (ctx := load(whisper))
    whisper.whisper_free(ctx)


@pytest.fixture
def params(whisper):
    params = whisper.whisper_full_default_params(whisper.WHISPER_SAMPLING_GREEDY)
    params.n_threads, params.audio_ctx = 1, 256  # five seconds, for speed
    return params


def test_bad_samples_are_refused(whisper, ctx, params, samples):
    with pytest.raises(ValueError, match=f"samples has room for {len(samples)} items"):
        whisper.whisper_full(ctx, params, samples, len(samples) + 1)
    with pytest.raises(TypeError, match="has float64"):
        whisper.whisper_full(ctx, params, samples.astype(np.float64), len(samples))
    with pytest.raises(ValueError, match="reads 201 samples"):
        whisper.whisper_full(ctx, params, samples[:200], 200)
    with pytest.raises(ValueError, match="reads 201 samples"):
        whisper.whisper_pcm_to_mel(ctx, None, 0, 1)


def test_other_counts_and_lengths_are_checked(whisper, ctx, params, samples):
    with pytest.raises(ValueError, match="n_threads is 0"):
        whisper.whisper_pcm_to_mel(ctx, samples, len(samples), 0)
    with pytest.raises(ValueError, match="n_processors is 0"):
        whisper.whisper_full_parallel(ctx, params, samples, len(samples), 0)
    with pytest.raises(ValueError, match="data has room for 100 items"):
        whisper.whisper_set_mel(ctx, samples[:100], 100, 80)
    with pytest.raises(ValueError, match="lang_probs has room for 5 items"):
        whisper.whisper_lang_auto_detect(ctx, 0, 1, np.zeros(5, np.float32))
    with pytest.raises(ValueError, match="vocabulary has no token"):
        whisper.whisper_token_to_str(ctx, whisper.whisper_n_vocab(ctx))
    params.prompt_tokens, params.prompt_n_tokens = (whisper.whisper_token * 2)(), 3
    with pytest.raises(ValueError, match="prompt_tokens has room for 2 items"):
        whisper.whisper_full(ctx, params, samples, len(samples))
    params.prompt_n_tokens = params.n_threads = 0
    with pytest.raises(ValueError, match="n_threads is 0"):
        whisper.whisper_full(ctx, params, samples, len(samples))


def test_indices_end_with_the_transcript(whisper, ctx, params, samples):
    assert whisper.whisper_full(ctx, params, samples, len(samples)) == 0
    assert words_of(whisper.whisper_full_get_segment_text(ctx, 0).decode()) == WORDS
    for segment in (-1, whisper.whisper_full_n_segments(ctx)):
        with pytest.raises(ValueError, match=f"there is no segment {segment}"):
            whisper.whisper_full_get_segment_text(ctx, segment)
    count = whisper.whisper_full_n_tokens(ctx, 0)
    assert whisper.whisper_full_get_token_text(ctx, 0, count - 1)
    with pytest.raises(ValueError, match=f"there is no token {count}"):
        whisper.whisper_full_get_token_text(ctx, 0, count)


def test_a_state_has_indices_of_its_own(whisper, ctx, params, samples):
    state = whisper.whisper_init_state(ctx)
    assert whisper.whisper_full_with_state(ctx, state, params, samples, len(samples)) == 0
    assert whisper.whisper_full_n_segments(ctx) == 0
    assert whisper.whisper_full_get_token_text_from_state(ctx, state, 0, 1) == b" Good"
    with pytest.raises(ValueError, match="there is no segment 9"):
        whisper.whisper_full_get_token_text_from_state(ctx, state, 9, 0)
    with pytest.raises(ValueError, match="there is no token 99"):
        whisper.whisper_full_get_token_text_from_state(ctx, state, 0, 99)
    whisper.whisper_free_state(state)


def test_a_freed_context_is_refused(whisper, params, samples):
    whisper.whisper_free(ctx := load(whisper))
    with pytest.raises(ClosedError):
        whisper.whisper_full(ctx, params, samples, len(samples))
    with pytest.raises(ClosedError):
        whisper.whisper_free(ctx)


def test_another_thread_is_refused(whisper, ctx, params, samples):
    with ThreadPoolExecutor(1) as pool, pytest.raises(WrongThreadError):
        pool.submit(whisper.whisper_full, ctx, params, samples, len(samples)).result()


def test_a_dropped_callback_is_kept(whisper):
    lines = []

    def log(level, text, user_data):
        lines.append(text)

    whisper.whisper_log_set(whisper.ggml_log_callback(log), None)
    alive = weakref.ref(log)
    del log
    gc.collect()
    assert alive()
    whisper.whisper_free(load(whisper))
    assert any(b"whisper-tiny.bin" in line for line in lines)


def test_a_callbacks_exception_reaches_the_caller(whisper, ctx, params, samples):
    def on_segment(ctx, state, n_new, user_data):
        text = whisper.whisper_full_get_segment_text(ctx, 0)
        raise LookupError(words_of(text.decode()))

    params.new_segment_callback = whisper.whisper_new_segment_callback(on_segment)
    with pytest.raises(LookupError, match=WORDS):
        whisper.whisper_full(ctx, params, samples, len(samples))
    assert whisper.whisper_full_n_segments(ctx) == 1
