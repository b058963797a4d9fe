"""What the first release stored still opens, whole. `write_files.py` wrote these files."""

import base64
import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import pyllama
from pyllama import Context, Engine, Feed, Model, Sampling, Session, State
from pyllama.cli.program import program
from pyllama.raw import build
from pyllama.stores import DirectoryStore, RedisStore
from pyllama.testing import write_tiny_model
from tests.generating import TOLERANCE, alone, fresh_logits
from tests.release.write_files import CHAT, CONVERSATION, PROMPT, SAMPLING, SCHEMA, values

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.1.0"
# Another llama.cpp takes the tokens of a state, and computes its cache again.
SAME_LLAMA_CPP = (FOLDER / "llama-cpp-version.txt").read_text("utf-8").strip() == build.version


def stored(name):
    return base64.decodebytes((FOLDER / f"{name}.base64").read_bytes())


def unpickled(name):
    return pickle.loads(stored(f"pickles/{name}"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Model(write_tiny_model(tmp_path_factory.mktemp("release") / "tiny.gguf")) as model:
        yield model


@pytest.fixture(scope="module")
def today(model):
    return values(model)


def assert_continues(model, state):
    assert state.tokens == PROMPT
    np.testing.assert_allclose(state.logits, fresh_logits(model, PROMPT), atol=TOLERANCE)
    with Session(model, n_threads=1) as session:
        session.restore(state)
        assert session.complete(4).result().tokens == alone(model, PROMPT, 4)
    with Context(model, 256, n_threads=1) as context:
        context.memory.restore(state)
        context.generate([Feed([65, 66])])
        if SAME_LLAMA_CPP:
            assert context.performance().prompt_tokens <= 2, "the saved cache was not used"


def test_a_state(model):
    assert_continues(model, State.from_bytes(stored("state-plain")))


def test_a_recurrent_state(tiny_of):
    with tiny_of("recurrent") as model:
        assert_continues(model, State.from_bytes(stored("state-recurrent")))


def test_a_chat_goes_on_as_if_it_had_not_been_saved(model, tmp_path):
    def chat(name, lines):
        arguments = [*CHAT, "--model", str(model.path), "--save", str(tmp_path / name)]
        done = CliRunner().invoke(program, arguments, lines, catch_exceptions=False)
        assert done.exit_code == 0
        assert "does not fit" not in done.stderr
        return json.loads((tmp_path / name).read_bytes().partition(b"\n")[0])["messages"]

    (tmp_path / "old").write_bytes(stored("chat"))
    messages = chat("old", "More\n")
    assert len(messages) == 4
    assert messages == chat("new", "Hi\nMore\n")


def assert_conversation_is_found(model, store):
    prompt = [*PROMPT, *unpickled("Result").tokens, 65]
    with Engine(model, 256, store=store, n_threads=1) as engine:
        result = engine.submit(prompt, 4, conversation=CONVERSATION).result()
        assert (engine.stats().store_hits, engine.stats().store_errors) == (1, 0)
    assert result.tokens == alone(model, prompt, 4)
    assert result.cached_tokens >= len(PROMPT) or not SAME_LLAMA_CPP


def test_a_directory_store(model, tmp_path):
    for file in (FOLDER / "directory").iterdir():
        (tmp_path / file.stem).write_bytes(stored(f"directory/{file.stem}"))
    assert_conversation_is_found(model, DirectoryStore(tmp_path))


def test_a_redis_store(model, redis_server):
    import redis

    (entry,) = (FOLDER / "redis" / "pyllama").iterdir()
    with redis.Redis.from_url(redis_server.url) as client:
        client.rpush(f"pyllama:{entry.name}", stored(f"redis/pyllama/{entry.name}/0"))
    assert_conversation_is_found(model, RedisStore(redis_server.url))


def test_a_pickled_state(model):
    assert_continues(model, unpickled("State"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Sampling", SAMPLING), ("Sampling-schema", {"json_schema": SCHEMA, "seed": 7})],
)
def test_a_pickled_sampling(model, name, settings):
    old, new = unpickled(name), Sampling(**settings)
    assert (old, hash(old)) == (new, hash(new))
    assert alone(model, PROMPT, 4, old) == alone(model, PROMPT, 4, new)


def test_a_pickled_result(today):
    old, new = unpickled("Result"), today["Result"]
    assert dataclasses.replace(old, logprobs=new.logprobs) == new
    for token, expected in zip(old.logprobs, new.logprobs, strict=True):
        assert type(token) is pyllama.Token
        assert token.id == expected.id
        assert token.logprob == pytest.approx(expected.logprob, abs=TOLERANCE)
        np.testing.assert_allclose(token.top, expected.top, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["SpecialTokens", "Drawn", "Feed", "StressReport"])
def test_a_pickled_value(today, name):
    old = unpickled(name)
    assert (type(old), old) == (type(today[name]), today[name])


@pytest.mark.parametrize(
    ("name", "field"),
    [("EngineStats", "generated_tokens"), ("Performance", "prompt_tokens")],
)
def test_pickled_measurements(today, name, field):
    old = unpickled(name)
    assert type(old) is type(today[name])
    assert dataclasses.asdict(old)[field] == 3  # asdict reads every field that it has today


def test_a_pickled_system_info(today):
    old, new = unpickled("SystemInfo"), today["SystemInfo"]
    assert (type(old), type(old.devices[0])) == (type(new), type(new.devices[0]))
    assert dataclasses.asdict(old)["devices"][0]["name"] == "CPU"


def test_a_pickled_batch(model):
    batch = unpickled("Batch")
    assert (batch.capacity, len(batch), batch.add(65)) == (8, 3, 3)
    with Context(model, 256, n_threads=1) as context:
        context.decode(batch)
        expected = fresh_logits(model, [*PROMPT, 65])
        np.testing.assert_allclose(context.logits(), expected, atol=TOLERANCE)


def test_a_pickled_directory_store(tmp_path, monkeypatch):
    # It names its folder in full, and a pickle holds that as one string for each part.
    folder = b"\x8c\x01/\x94\x8c\x03tmp"
    data = stored("pickles/DirectoryStore")
    assert data.count(folder) == 1
    monkeypatch.chdir(tmp_path)
    store = pickle.loads(data.replace(folder, folder.replace(b"/", b".")))
    store.put("key", b"data")
    assert DirectoryStore(tmp_path / "tmp" / "pyllama-store").get("key") == b"data"
    with pytest.raises(ValueError, match="which is 100"):
        store.put("key", bytes(101))


def test_pickled_errors(today):
    old = unpickled("errors")
    assert len(old) == 16
    assert {type(error) for error in old} <= {type(error) for error in today["errors"]}
    assert {error.args for error in old} == {("why",)}
