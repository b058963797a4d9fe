"""Other people's integrations with llama.cpp run on `pyllama.llama_cpp`, as on the original."""

import ast
import functools
import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.integrations, pytest.mark.timeout(1200)]

PROGRAMS = [
    f"{path.stem}.{node.name}"
    for path in sorted(Path(__file__).with_name("programs").glob("[!_]*.py"))
    for node in ast.parse(path.read_text("utf-8")).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]
# The programs that go wrong on the original: words of its outcome, and the right result.
WRONG_ON_THE_ORIGINAL = {
    # It gives SmolLM2's template a past call, which has no content, and the template needs one.
    "haystack.tool_and_its_result": ("UndefinedError", ["get_weather", {"city": "Paris"}]),
    "langchain.chat_tool_and_its_result": ("can only concatenate str", {"city": "Paris"}),
    # It repeats the tool's name in each chunk, and LangChain joins them.
    "langchain.chat_tool_streamed": (
        "get_weatherget_weather",
        [["get_weather", {"city": "Paris"}]],
    ),
}


@pytest.fixture(scope="module")
def outcome(python_with, models, tmp_path_factory):
    @functools.cache
    def run(package, library):
        folder, module = tmp_path_factory.mktemp(library), f"tests.integrations.programs.{library}"
        arguments = package, module, json.dumps(models), folder
        return folder, python_with(package, "-m", "tests.integrations.run", *arguments, cwd=folder)

    def outcome(package, program):
        library, name = program.split(".")
        folder, done = run(package, library)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads((folder / f"{name}.json").read_bytes())

    return outcome


def roughly(value):
    """Equal to what has the same structure, and nearly the same numbers."""
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, abs=0.02) if isinstance(value, float) else value


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_works_and_gives_what_it_does_on_the_original(outcome, program):
    ours, original = outcome("pyllama", program), outcome("original", program)
    assert "result" in ours, ours["error"]
    if program in WRONG_ON_THE_ORIGINAL:
        words, result = WRONG_ON_THE_ORIGINAL[program]
        assert words in str(original) and ours["result"] == result
    elif original:  # it is empty for a program that is `here_only`
        assert ours == roughly(original), original.get("error")
