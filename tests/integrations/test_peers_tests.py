"""llama-cpp-python's own tests, unchanged, on both packages. `-rP` shows the table of outcomes."""

import json
from fnmatch import fnmatchcase
from xml.etree import ElementTree

import pytest

from tests.components import converted, missing
from tests.integrations.conftest import ROOT

pytestmark = [pytest.mark.integrations, pytest.mark.timeout(1200)]

SOURCE = ROOT / ".cache/peer-tests"
# The tests that do not pass here: a pattern, whether they pass on the original, and the reason.
NOT_PASSING = [
    ("test_llama_cpp_tokenization", True, "It reads the private pointer `_ctx.ctx`."),
    ("test_ram_cache_exact_*", True, "It counts the calls of `load_state`, which no cache makes."),
    ("test_hf_tokenizer_config_*", True, "It expects `</s>` after a prompt that awaits a reply."),
    ("test_real_model", False, "It uses `_internals`, and expects Qwen's token ids."),
    ("test_real_llama", False, "It expects two draws to differ, and this model's are equal."),
]


@pytest.fixture
def outcomes(python_with, models, tiny_paths, tmp_path):
    if not SOURCE.exists():
        missing(f"{SOURCE} is not there; `make test-integrations` unpacks it")
    stand_ins = {
        "lmstudio-community/Qwen3.5-0.8B-GGUF": str(converted("smollm2-1.7b-instruct-q8_0")),
        "ggml-org/models": models["chat"],
        "CompendiumLabs/bge-small-en-v1.5-gguf": models["embedder"],
        "QuantFactory/mamba-130m-hf-GGUF": str(tiny_paths["recurrent"]),
        "tiiuae/Falcon-H1-Tiny-90M-Instruct-GGUF": str(tiny_paths["hybrid"]),
    }

    def outcomes(package):
        """For each test, None if it passed, and else the error."""
        report = tmp_path / f"{package}.xml"
        options = ["-p", "tests.integrations.peer_plugin", "-p", "no:cacheprovider"]
        options += ["-c", "/dev/null", "--rootdir", SOURCE, "--confcutdir", SOURCE]
        options += ["--continue-on-collection-errors", "--junit-xml", report]
        variables = {"LLAMA_PACKAGE": package, "STAND_IN_MODELS": json.dumps(stand_ins)}
        done = python_with(package, "-m", "pytest", *options, "tests", cwd=SOURCE, **variables)
        assert report.exists(), done.stdout + done.stderr
        return {
            case.get("name"): next((each.get("message") for each in case), None)
            for case in ElementTree.parse(report).iter("testcase")
        }

    return outcomes


def test_those_that_fail_are_the_known_ones(outcomes):
    ours, original, surprises = outcomes("pyllama"), outcomes("original"), []
    assert len(original) > 20
    for name in original:
        error = ours.get(name, "its file could not be imported")
        found = error is None, original[name] is None
        known = [row for row in NOT_PASSING if fnmatchcase(name, row[0])]
        wanted = (False, known[0][1]) if known else (True, True)
        here, there = ("passes" if passes else "fails" for passes in found)
        print(f"{name}: {here} here, {there} on the original.", known[0][2] if known else "")
        if found != wanted:
            surprises.append(f"{name}\n  here: {error}\n  on the original: {original[name]}")
    assert not surprises, "\n".join(surprises)
