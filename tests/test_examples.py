"""Every file in examples/ runs, and does what it says."""

import asyncio
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pyllama import Model, Session
from pyllama.raw import lib
from pyllama.testing import write_tiny_model
from tests.bindgen.support import other_prefix_path
from tests.components import converted

EXAMPLES = Path(__file__).parent.parent / "examples"
ON_CTYPES = ["ctypes_handle.py", "generate_ctypes.py"]
GENERATORS = [*ON_CTYPES, "generate_raw.py", "generate_safe.py"]


def output_of(name, *paths):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *paths]).decode()


def test_no_example_goes_untested():
    present = {each.name for each in EXAMPLES.iterdir()} - {"__pycache__"}
    others = {
        "code_completion.py",
        "retrieval.py",
        "steering.py",
        "tool_call.py",
        "train_checked.py",
    }
    # test_whisper_example.py runs the one for whisper.cpp, and tests/checked the other rules.
    assert present == {*GENERATORS, *others, "transcribe_whisper.py", "rules"}
    rules = {each.stem for each in (EXAMPLES / "rules").iterdir()}
    assert rules == {"sqlite3", "whisper", "zlib"}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_prints_the_reference(name, f16_path, reference):
    if name == "generate_raw.py" and not hasattr(lib, "llama_process"):
        pytest.skip("these headers do not declare llama_process")
    assert output_of(name, f16_path) == reference["continuations"][0]["greedy_text"] + "\n"


@pytest.mark.parametrize("name", ON_CTYPES)
def test_ctypes_needs_no_native_module_and_takes_another_llama_cpp(
    name, f16_path, reference, monkeypatch, tmp_path
):
    (tmp_path / "_pyllama_native.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("LLAMA_CPP_PREFIX", str(other_prefix_path()))
    assert output_of(name, f16_path) == reference["continuations"][0]["greedy_text"] + "\n"


@pytest.mark.skipif(
    not hasattr(lib, "LLAMA_LOAD_MODE_NONE"), reason="these headers do not declare load modes"
)
def test_training_lowers_the_loss(tmp_path):
    printed = output_of("train_checked.py", write_tiny_model(tmp_path / "tiny.gguf"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 10
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2


def test_steering_changes_the_mood(f16_path):
    sad, plain, happy = output_of("steering.py", f16_path).splitlines()
    assert re.search("worse|terrible|awful", sad) and re.search("fun|joy|happy", happy)
    assert not re.search("worse|terrible|awful|fun|joy|happy", plain)


@pytest.mark.real
def test_a_model_calls_a_tool_and_uses_its_result():
    path = converted("smollm2-1.7b-instruct-q8_0")
    call, answer = output_of("tool_call.py", path).split("\n", 1)
    assert call.startswith("count_in_stock({'item': 'bolts'})")
    assert "4172" in answer.replace(",", "")


@pytest.mark.real
def test_retrieval_finds_the_passage_and_answers_from_it():
    names = ["all-minilm-l6-v2-f16", "ms-marco-minilm-l6-v2-f16", "smollm2-1.7b-instruct-q8_0"]
    assert output_of("retrieval.py", *map(converted, names)).endswith("1871.\nAnswer(year=1871)\n")


def test_code_completion_reuses_its_session(tiny_paths):
    reused = re.findall(
        r"(\d+) of \d+ tokens", output_of("code_completion.py", tiny_paths["plain"])
    )
    assert len(reused) == 3
    assert all(int(count) > 40 for count in reused[1:])


def test_code_completion_cancels_stale_requests_and_fills_in_the_middle(tiny_paths):
    suggester_class = runpy.run_path(EXAMPLES / "code_completion.py")["Suggester"]

    async def type_twice(suggester):
        stale = suggester.suggest("a = 1\n" * 500, "end")  # more than fits
        await asyncio.sleep(0)
        text, *_ = await suggester.suggest("b = ", "end")
        assert stale.cancelled()
        return text

    with Model(tiny_paths["plain"]) as model, Session(model, 512, n_threads=1) as session:
        text = asyncio.run(type_twice(suggester_class(model, session)))
        prompt = model.infill_prompt("b = ", "end")
        assert session.tokens[: len(prompt)] == prompt
        session.set_context(prompt)
        assert text == session.complete(32, stop="\n").result().text
