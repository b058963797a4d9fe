"""Converted models at their own jobs, beside what transformers computes. `make test-real`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pyllama import Context, Engine, Image, Model, Session, State
from pyllama.cli.program import program
from tests.components import converted, converter_python
from tests.generating import PATIENCE
from tests.pictures import circle, data_url

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[1]
REFERENCE = json.loads((ROOT / "tests/reference/converted.json").read_bytes())
COLOURS = {"red": (220, 20, 20), "blue": (20, 20, 220)}
QUESTION = "What color is the circle? Answer in one word."


@pytest.fixture(scope="module")
def smolvlm():
    name = "smolvlm-256m-instruct-f16"
    with Model(converted(name), mmproj=converted(f"mmproj-{name}")) as model:
        yield model


def about(colour):
    picture = {"type": "image_url", "image_url": {"url": data_url(circle(COLOURS[colour]))}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": QUESTION}]}]


def test_smolvlm_tells_a_red_circle_from_a_blue_one(smolvlm):
    with Engine(smolvlm, 1024) as engine:
        completions = {colour: engine.chat(about(colour), max_tokens=8) for colour in COLOURS}
        for colour, completion in completions.items():
            assert colour in completion.result(PATIENCE).text.lower()
        again = engine.chat(about("red"), max_tokens=8).result(PATIENCE)
        assert again.cached_tokens == again.prompt_tokens - 1
        with Session(smolvlm, 512) as session:
            assert session.chat(about("red"), max_tokens=8).result().text == again.text
            saved = session.save().to_bytes()
    with Session(smolvlm, 512) as session:
        session.restore(State.from_bytes(saved))
        assert session.chat(about("red"), max_tokens=8).result().cached_tokens > 64


def test_the_command_line_asks_about_a_picture(tmp_path):
    import PIL.Image

    PIL.Image.fromarray(circle(COLOURS["blue"])).save(tmp_path / "circle.jpg")
    assert Image(tmp_path / "circle.jpg").width == 256
    name = "smolvlm-256m-instruct-f16"
    arguments = ["run", "-m", converted(name), "--mmproj", converted(f"mmproj-{name}"), "-n", "8"]
    arguments += ["--temperature", "0", "--image", tmp_path / "circle.jpg", QUESTION]
    assert "blue" in CliRunner().invoke(program, list(map(str, arguments))).stdout.lower()


def test_ranking_equals_transformers():
    wanted = REFERENCE["cross-encoder/ms-marco-MiniLM-L6-v2"]
    with Model(converted("ms-marco-minilm-l6-v2-f16")) as model:
        scores = Context(model, embeddings=True, pooling="rank").rank(
            wanted["query"], wanted["documents"]
        )
    assert scores.tolist() == pytest.approx(wanted["scores"], abs=0.02)


def test_flan_t5_translates_and_scores_as_transformers_does():
    with Model(converted("flan-t5-small-f32")) as model, Session(model) as session:
        for wanted in REFERENCE["google/flan-t5-small"]:
            session.set_context(wanted["prompt"])
            assert session.complete(30).result().text == wanted["text"]
            assert session.score([wanted["text"]]) == pytest.approx([wanted["logprob"]], abs=0.1)


INSIDE = """
import sys, numpy, torch, transformers
tokens = torch.from_numpy(numpy.load("tokens.npy"))[None]
model = transformers.AutoModel.from_pretrained(
    sys.argv[1], dtype=torch.float32, attn_implementation="eager"
)
with torch.no_grad():
    out = model(tokens, output_hidden_states=True, output_attentions=True)
numpy.savez("inside.npz", states=torch.cat(out.hidden_states), attention=out.attentions[3][0])
"""


@pytest.mark.parametrize("encoder", [False, True], ids=["SmolLM2", "MiniLM"])
def test_hidden_states_and_attention_are_those_of_transformers(encoder, f16_path, tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, settings = Model(f16_path), {"n_batch": 16}
    if encoder:
        repo = "sentence-transformers/all-MiniLM-L6-v2"
        model, settings = Model(converted("all-minilm-l6-v2-f16")), {"embeddings": True}
    tokens = model.tokenize("A harbour town woke slowly, one lamp and one gull at a time. " * 4)
    np.save(tmp_path / "tokens.npy", tokens)
    subprocess.run([converter_python(), "-c", INSIDE, repo], cwd=tmp_path, check=True)
    expected = np.load(tmp_path / "inside.npz")

    ctx = Context(model, 256, flash_attn=False, **settings)
    with ctx.watch("kq_soft_max-3") as tensors:
        states = ctx.hidden_states(tokens, range(model.n_layer + 1))
    errors = np.linalg.norm(states - expected["states"], axis=2) / np.linalg.norm(states, axis=2)
    assert errors.max() < 0.01
    attention = tensors["kq_soft_max-3"][:, :, : len(tokens)]
    assert np.abs(attention - expected["attention"]).max() < 0.01
    print(errors.max(), np.abs(attention - expected["attention"]).max())
