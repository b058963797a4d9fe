"""What each release stored still opens, whole. `write_files.py` wrote these files."""

import base64
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pyllama import Context, Engine, Feed, Model, Session, State
from pyllama.cli.program import program
from pyllama.raw import build
from pyllama.stores import DirectoryStore, MemoryStore, RedisStore
from pyllama.testing import write_tiny_model
from tests.generating import TOLERANCE, alone, fresh_logits
from tests.release.write_files import (
    CHAT,
    CONVERSATION,
    LONG_PROMPT,
    PROMPT,
    converse,
    picture_options,
    picture_prompt,
    state_of,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(file.parent.name for file in FIXTURES.glob("*/llama-cpp-version.txt"))
with_format_2 = pytest.mark.parametrize("release", RELEASES[1:], indirect=True)


def decoded(file):
    return base64.decodebytes(file.read_bytes())


class Release:
    def __init__(self, name):
        self.folder = FIXTURES / name
        # Another llama.cpp takes the tokens of a state, and computes its cache again.
        version = (self.folder / "llama-cpp-version.txt").read_text("utf-8").strip()
        self.same_llama_cpp = version == build.version

    def stored(self, name):
        return decoded(self.folder / f"{name}.base64")


@pytest.fixture(params=RELEASES)
def release(request):
    return Release(request.param)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Model(write_tiny_model(tmp_path_factory.mktemp("release") / "tiny.gguf")) as model:
        yield model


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
def test_a_chat_with_a_picture_goes_on_as_if_it_had_not_been_saved(release, vision_paths, tmp_path):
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
    prompt = [*PROMPT, *converse(model, MemoryStore(2**20)).tokens, 65]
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
    assert_continues(release, model, pickle.loads(release.stored("pickles/State")))


@pytest.mark.parametrize("name", ["tokens-with-pixels", "tokens-with-embeddings"])
def test_a_pickled_list_of_tokens_with_a_picture(vision_paths, name):
    """These have the second release's module names.

    A token pickles its picture's pixels until the picture is encoded, and then its embeddings.
    """
    tokens = pickle.loads(decoded(Path(__file__).with_name("pickles") / f"{name}.base64"))
    path, projector = vision_paths["idefics3"]
    with Model(path, mmproj=projector) as model:
        expected = model.prompt_tokens(picture_prompt())
        assert [max(token, -1) for token in tokens] == [max(token, -1) for token in expected]
        if Release("bd38f0a").same_llama_cpp:  # another one refuses the pixels, with advice
            assert tokens == expected
            logits = state_of(model, tokens).logits
            saved = State.from_bytes(Release("bd38f0a").stored("state-picture"))
            np.testing.assert_allclose(logits, saved.logits, atol=TOLERANCE)
