"""What each release stored still opens, whole. `write_files.py` wrote these files."""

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
from tests.release.write_files import (
    CHAT,
    CONVERSATION,
    LONG_PROMPT,
    PROMPT,
    SAMPLING,
    SCHEMA,
    picture_options,
    picture_prompt,
    values,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(file.parent.name for file in FIXTURES.glob("*/api.txt"))
with_format_2 = pytest.mark.parametrize("release", RELEASES[1:], indirect=True)


class Release:
    def __init__(self, name):
        self.folder = FIXTURES / name
        # Another llama.cpp takes the tokens of a state, and computes its cache again.
        version = (self.folder / "llama-cpp-version.txt").read_text("utf-8").strip()
        self.same_llama_cpp = version == build.version

    def stored(self, name):
        return base64.decodebytes((self.folder / f"{name}.base64").read_bytes())

    def unpickled(self, name):
        return pickle.loads(self.stored(f"pickles/{name}"))


@pytest.fixture(params=RELEASES)
def release(request):
    return Release(request.param)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Model(write_tiny_model(tmp_path_factory.mktemp("release") / "tiny.gguf")) as model:
        yield model


@pytest.fixture(scope="module")
def today(model):
    return values(model)


def assert_continues(release, model, state):
    assert state.tokens == PROMPT
    np.testing.assert_allclose(state.logits, fresh_logits(model, PROMPT), atol=TOLERANCE)
    with Session(model, n_threads=1) as session:
        session.restore(state)
        assert session.complete(4).result().tokens == alone(model, PROMPT, 4)
    with Context(model, 256, n_threads=1) as context:
        context.memory.restore(state)
        context.generate([Feed([65, 66])])
        if release.same_llama_cpp:
            assert context.performance().prompt_tokens <= 2, "the saved cache was not used"


def test_a_state(release, model):
    assert_continues(release, model, State.from_bytes(release.stored("state-plain")))


def test_a_recurrent_state(release, tiny_of):
    with tiny_of("recurrent") as model:
        assert_continues(release, model, State.from_bytes(release.stored("state-recurrent")))


@with_format_2
def test_a_state_with_checkpoints(release, tiny_of):
    data = release.stored("state-checkpoints")
    assert (data[8], b"CKPT" in data) == (2, True)
    prompt = [*LONG_PROMPT[:-3], 90]
    with tiny_of("recurrent") as model, Session(model, n_threads=1) as session:
        session.restore(State.from_bytes(data))
        assert session.tokens == LONG_PROMPT
        session.truncate(len(prompt) - 1)
        result = session.complete(1).result()
        assert result.cached_tokens >= len(LONG_PROMPT) - 9 or not release.same_llama_cpp
        session.set_context(prompt)
        assert session.complete(4).result().tokens == alone(model, prompt, 4)


@with_format_2
def test_a_state_with_a_picture(release, vision_paths):
    data = release.stored("state-picture")
    assert (data[8], b"MDIA" in data) == (2, True)
    path, projector = vision_paths["idefics3"]
    with Model(path, mmproj=projector) as model, Session(model, n_threads=1) as session:
        state = State.from_bytes(data)
        session.restore(state)
        session.truncate(len(state.tokens) - 2)  # so that the logits are computed again
        session.advance(state.tokens[-2:])
        np.testing.assert_allclose(session.logits(), state.logits, atol=TOLERANCE)
        if release.same_llama_cpp:  # another one encodes the same picture differently
            assert session.set_context(picture_prompt()) == len(state.tokens)


def chat(file, lines, options):
    """The first line of the file, after `pyllama chat` has been given these lines."""
    arguments = [*CHAT, *options, "--save", str(file)]
    done = CliRunner().invoke(program, arguments, lines, catch_exceptions=False)
    assert done.exit_code == 0
    assert "does not fit" not in done.stderr
    return json.loads(file.read_bytes().partition(b"\n")[0])


def test_a_chat_goes_on_as_if_it_had_not_been_saved(release, model, tmp_path):
    options = ["--model", str(model.path)]
    (tmp_path / "old").write_bytes(release.stored("chat"))
    messages = chat(tmp_path / "old", "More\n", options)["messages"]
    assert len(messages) == 4
    assert messages == chat(tmp_path / "new", "Hi\nMore\n", options)["messages"]


@with_format_2
def test_and_so_does_one_with_a_picture(release, vision_paths, tmp_path):
    options, data = (
        picture_options(vision_paths["idefics3"], tmp_path),
        release.stored("chat-picture"),
    )
    before = json.loads(data.partition(b"\n")[0])
    (tmp_path / "old").write_bytes(data)
    old = chat(tmp_path / "old", "More\n", options[:-2])
    assert (before["version"], old["messages"][:2]) == (2, before["messages"])
    # The first message is left out, since another Pillow may write the same picture otherwise.
    assert old["messages"][1:] == chat(tmp_path / "new", "Hi\nMore\n", options)["messages"][1:]
    assert len(old["messages"]) == 4


def assert_conversation_is_found(release, model, store):
    prompt = [*PROMPT, *release.unpickled("Result").tokens, 65]
    with Engine(model, 256, store=store, n_threads=1) as engine:
        result = engine.submit(prompt, 4, conversation=CONVERSATION).result()
        assert (engine.stats().store_hits, engine.stats().store_errors) == (1, 0)
    assert result.tokens == alone(model, prompt, 4)
    assert result.cached_tokens >= len(PROMPT) or not release.same_llama_cpp


def test_a_directory_store(release, model, tmp_path):
    for file in (release.folder / "directory").iterdir():
        (tmp_path / file.stem).write_bytes(release.stored(f"directory/{file.stem}"))
    assert_conversation_is_found(release, model, DirectoryStore(tmp_path))


def test_a_redis_store(release, model, redis_server):
    import redis

    (entry,) = (release.folder / "redis" / "pyllama").iterdir()
    with redis.Redis.from_url(redis_server.url) as client:
        client.rpush(f"pyllama:{entry.name}", release.stored(f"redis/pyllama/{entry.name}/0"))
    assert_conversation_is_found(release, model, RedisStore(redis_server.url))


def test_a_pickled_state(release, model):
    assert_continues(release, model, release.unpickled("State"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Sampling", SAMPLING), ("Sampling-schema", {"json_schema": SCHEMA, "seed": 7})],
)
def test_a_pickled_sampling(release, model, name, settings):
    old, new = release.unpickled(name), Sampling(**settings)
    assert (old, hash(old)) == (new, hash(new))
    assert alone(model, PROMPT, 4, old) == alone(model, PROMPT, 4, new)


def test_a_pickled_result(release, today):
    old, new = release.unpickled("Result"), today["Result"]
    assert dataclasses.replace(old, logprobs=new.logprobs) == new
    for token, expected in zip(old.logprobs, new.logprobs, strict=True):
        assert type(token) is pyllama.Token
        assert token.id == expected.id
        assert token.logprob == pytest.approx(expected.logprob, abs=TOLERANCE)
        np.testing.assert_allclose(token.top, expected.top, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["SpecialTokens", "Drawn", "Feed", "StressReport"])
def test_a_pickled_value(release, today, name):
    old = release.unpickled(name)
    assert (type(old), old) == (type(today[name]), today[name])


@pytest.mark.parametrize(
    ("name", "field"),
    [("EngineStats", "generated_tokens"), ("Performance", "prompt_tokens")],
)
def test_pickled_measurements(release, today, name, field):
    old = release.unpickled(name)
    assert type(old) is type(today[name])
    assert dataclasses.asdict(old)[field] == 3  # asdict reads every field that it has today


def test_a_pickled_system_info(release, today):
    old, new = release.unpickled("SystemInfo"), today["SystemInfo"]
    assert (type(old), type(old.devices[0])) == (type(new), type(new.devices[0]))
    assert dataclasses.asdict(old)["devices"][0]["name"] == "CPU"


def test_a_pickled_batch(release, model):
    batch = release.unpickled("Batch")
    assert (batch.capacity, len(batch), batch.add(65)) == (8, 3, 3)
    with Context(model, 256, n_threads=1) as context:
        context.decode(batch)
        expected = fresh_logits(model, [*PROMPT, 65])
        np.testing.assert_allclose(context.logits(), expected, atol=TOLERANCE)


def test_a_pickled_directory_store(release, tmp_path, monkeypatch):
    # It names its folder in full, and a pickle holds that as one string for each part.
    folder = b"\x8c\x01/\x94\x8c\x03tmp"
    data = release.stored("pickles/DirectoryStore")
    assert data.count(folder) == 1
    monkeypatch.chdir(tmp_path)
    store = pickle.loads(data.replace(folder, folder.replace(b"/", b".")))
    store.put("key", b"data")
    assert DirectoryStore(tmp_path / "tmp" / "pyllama-store").get("key") == b"data"
    with pytest.raises(ValueError, match="which is 100"):
        store.put("key", bytes(101))


def test_pickled_errors(release, today):
    old = release.unpickled("errors")
    assert len(old) >= 16
    assert {type(error) for error in old} <= {type(error) for error in today["errors"]}
    assert {error.args for error in old} == {("why",)}
