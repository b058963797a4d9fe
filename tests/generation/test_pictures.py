"""Pictures in sessions and engines, beside mtmd's own way of decoding them."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

from pyllama import (
    Abort,
    AbortedError,
    Batch,
    Context,
    ContextFullError,
    Engine,
    Image,
    Model,
    ModelLoadError,
    Sampling,
    Session,
    State,
    StateError,
)
from pyllama.core.model.projector import Projector
from pyllama.raw import lib
from pyllama.stores import MemoryStore
from pyllama.testing.models.projector import VISION_KINDS, write_tiny_projector
from tests.core.support import TOLERANCE, assert_close, feed, gap, noise
from tests.generating import PATIENCE
from tests.pictures import Oracle, data_url, picture

BEFORE, AFTER = noise(12, 1), noise(9, 2)
FIRST, SECOND = picture(1), picture(2)


@pytest.fixture(scope="module", params=VISION_KINDS)
def paths(request, vision_paths):
    return vision_paths[request.param]


@pytest.fixture(scope="module")
def model(paths):
    with Model(paths[0], mmproj=paths[1]) as model:
        yield model


@pytest.fixture(scope="module")
def oracle(paths):
    with Oracle(*paths) as oracle:
        yield oracle


@pytest.fixture
def seeing(vision_paths):
    return lambda kind: Model(vision_paths[kind][0], mmproj=vision_paths[kind][1])


@pytest.fixture
def encoded(monkeypatch):
    """The chunks that had to be encoded."""
    seen, encode = [], Projector.encode

    def counting(self, chunks, abort):
        seen.extend(chunk.id for chunk in chunks if not chunk.encoded)
        encode(self, chunks, abort)

    monkeypatch.setattr(Projector, "encode", counting)
    return seen


def prompt(*parts):
    return [Image(part) if isinstance(part, np.ndarray) else part for part in parts]


def session_of(model, *parts, **params):
    session = Session(model, 512, n_threads=1, **params)
    session.advance(prompt(*parts))
    return session


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("n_ubatch", [9, 512])
def test_text_and_pictures_give_what_mtmd_gives(model, oracle, n_ubatch):
    parts = [BEFORE, FIRST, AFTER, picture(3, 20, 44), SECOND, [5]]
    assert_close(session_of(model, *parts, n_ubatch=n_ubatch).logits(), oracle.logits(parts))


def test_two_pictures_between_the_same_words_are_not_confused(model, oracle):
    session = session_of(model, BEFORE, FIRST, AFTER)
    first, tokens = session.logits(), session.tokens
    kept = session.set_context(prompt(BEFORE, SECOND, AFTER))
    assert kept == next(at for at, token in enumerate(tokens) if token < 0)
    assert_close(session.logits(), oracle.logits([BEFORE, SECOND, AFTER]))
    assert gap(session.logits(), first) > TOLERANCE


def test_a_picture_is_encoded_once_while_anything_holds_it(model, encoded):
    pixels = picture(11)
    session = session_of(model, BEFORE, pixels, AFTER)
    count, length = len(encoded), len(session.tokens)
    assert session.set_context(prompt(BEFORE, pixels.copy(), AFTER, [1])) == length
    session_of(model, AFTER, pixels.copy())
    assert len(encoded) == count > 0


def test_a_context_lets_go_of_pictures_that_it_no_longer_holds(model):
    session = session_of(model, BEFORE, picture(12))
    chunk = weakref.ref(min(session.tokens).chunk)
    session.set_context(prompt(BEFORE, picture(13)))
    gc.collect()
    assert chunk() is None


def test_edits_around_a_picture(model, oracle):
    session = session_of(model, BEFORE, FIRST, AFTER, SECOND, AFTER)
    with_first = len(model.prompt_tokens(prompt(BEFORE, FIRST)))
    session.truncate(with_first + 2)
    assert_close(session.logits(), oracle.logits([BEFORE, FIRST, AFTER[:2]]))
    tokens = session.tokens
    inside = next(at for at, token in enumerate(tokens) if token < 0) + 1
    for cut in (lambda: session.truncate(inside), lambda: session.remove(2, inside)):
        with pytest.raises(ValueError, match=f"cut at {inside - 1} or"):
            cut()
    with pytest.raises(ValueError, match="only some"):
        session.set_context(tokens[:inside])
    assert session.tokens == tokens
    session.set_context(tokens[3:])
    assert_close(session.logits(), oracle.logits([BEFORE[3:], FIRST, AFTER[:2]]))


def test_a_prompt_that_ends_in_a_pictures_own_tokens_is_continued(model):
    tokens = model.prompt_tokens(prompt(BEFORE, FIRST))
    while tokens[-1] >= 0:
        tokens.pop()
    session = session_of(model, tokens)
    wanted = session.complete(4).result().tokens
    session.truncate(len(tokens))
    assert session.complete(4).result().tokens == wanted
    with Engine(model, 512, n_threads=1) as engine:
        assert [engine.submit(tokens, 4).result(PATIENCE).tokens for _ in "ab"] == [wanted] * 2


@pytest.mark.parametrize("layout", [{}, {"type_k": "f32"}], ids=["cached", "replayed"])
def test_a_state_carries_its_pictures(model, oracle, encoded, layout):
    pixels = picture(14)
    saved = session_of(model, BEFORE, pixels, AFTER).save().to_bytes()
    gc.collect()
    encoded.clear()
    state, session = State.from_bytes(saved), Session(model, 512, n_threads=1, **layout)
    assert state.to_bytes() == saved
    assert state.size == len(saved)
    session.restore(state)
    assert session.set_context(prompt(BEFORE, pixels, AFTER, [7])) == len(state.tokens)
    assert_close(session.logits(), oracle.logits([BEFORE, pixels, AFTER, [7]]))
    assert not encoded


def test_tokens_survive_a_copy_and_a_pickle_but_not_json(model, oracle):
    unencoded = pickle.dumps(model.prompt_tokens(prompt(BEFORE, picture(15))))
    gc.collect()
    session = session_of(model, copy.deepcopy(pickle.loads(unencoded)))
    assert_close(session.logits(), oracle.logits([BEFORE, picture(15)]))
    assert pickle.loads(pickle.dumps(session.tokens)) == session.tokens
    with pytest.raises(ValueError, match="token id"):
        session.set_context([int(token) for token in session.tokens])


def test_another_projector_refuses_the_state_and_the_tokens(seeing, vision_paths, tmp_path):
    session = session_of(seeing("gemma3"), BEFORE, FIRST)
    other = write_tiny_projector(tmp_path / "other.gguf", "gemma3", seed=5)
    for mmproj in (other, None):
        stranger = Session(Model(vision_paths["gemma3"][0], mmproj=mmproj), 512, n_threads=1)
        with pytest.raises(StateError, match="mmproj"):
            stranger.restore(session.save())
        with pytest.raises(ValueError, match="projector"):
            stranger.advance(session.tokens)


def test_an_aborted_encoding_leaves_the_context_as_it_was(model, oracle):
    ctx, abort, tokens = Context(model, 512, n_threads=1), Abort(), [*BEFORE]
    feed(ctx, tokens)
    more = model.prompt_tokens(prompt(picture(16), AFTER), first=False)
    abort.set()
    with pytest.raises(AbortedError):
        feed(ctx, more, abort)
    assert ctx.memory.tokens() == tokens
    assert_close(feed(ctx, more), oracle.logits([BEFORE, picture(16), AFTER]))


def test_a_raw_cut_after_a_picture_is_followed(seeing, vision_paths):
    model = seeing("qwen2vl")
    ctx, tokens = (
        Context(model, 512, n_threads=1),
        model.prompt_tokens(prompt(BEFORE, FIRST, AFTER)),
    )
    feed(ctx, tokens)
    with ctx.memory.pointer() as raw:
        lib.llama_memory_seq_rm(raw, 0, lib.llama_memory_seq_pos_max(raw, 0) - 1, -1)
    assert ctx.memory.tokens() == tokens[:-2]
    with Oracle(*vision_paths["qwen2vl"]) as oracle:
        assert_close(feed(ctx, [7]), oracle.logits([BEFORE, FIRST, [*AFTER[:-2], 7]]))


def test_a_picture_that_sees_itself_whole_needs_one_micro_batch(seeing):
    model = seeing("gemma3")
    with pytest.raises(ValueError, match="n_ubatch is 8"):
        session_of(model, FIRST, n_ubatch=8)
    with Engine(model, 256, 1, n_ubatch=8) as engine, pytest.raises(ValueError, match="n_ubatch"):
        engine.submit(prompt(FIRST))


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 2)])
def test_a_picture_of_any_shape_is_taken_or_refused(model, size):
    session = Session(model, 512, n_threads=1)
    try:
        session.advance(prompt(picture(4, *size)))
    except (ValueError, ContextFullError):
        session.advance([1])
    assert np.isfinite(session.logits()).all()


def test_settings_that_read_the_prompt_pass_over_pictures(model):
    parts = prompt(BEFORE, FIRST, BEFORE, FIRST, BEFORE)
    sampling = Sampling(temperature=0, repeat_penalty=1.2, dry_multiplier=0.5)
    wanted = session_of(model, *parts, speculate=False).complete(12, sampling).result().tokens
    draft_models = [] if model.is_recurrent else [model]
    for speculate in (True, *draft_models, lambda tokens, count: tokens[10:]):
        session = session_of(model, *parts, speculate=speculate)
        assert session.complete(12, sampling).result().tokens == wanted
    with pytest.raises(ValueError, match="prompt_logprobs"):
        session.complete(1, Sampling(prompt_logprobs=0))


def test_a_chat_takes_data_urls_and_images_alike(model):
    session = Session(model, 512, n_threads=1)
    messages = asking("a", url_part(data_url(FIRST)), "b")
    result = session.chat(messages, max_tokens=3).result()
    tokens = model.chat_prompt(asking("a", Image(FIRST), "b"))
    assert session.tokens == tokens + result.tokens
    shown = model.prompt_tokens(prompt(FIRST), first=False)
    start = tokens.index(ord("a"), tokens.index(shown[0]) - 1) + 1
    assert tokens[start : start + len(shown) + 1] == [*shown, ord("b")]
    with Engine(model, 512, n_threads=1) as engine:
        assert engine.chat(messages, max_tokens=3).result(PATIENCE).tokens == result.tokens


def test_the_media_marker_stays_text(model):
    tokens = model.chat_prompt(asking("<__media__>", Image(FIRST)))
    assert "<__media__>" in model.detokenize([token for token in tokens if token >= 0])
    assert sum(token < 0 for token in tokens) == sum(
        t < 0 for t in model.prompt_tokens(prompt(FIRST))
    )


def test_a_message_opens_no_url_or_path(seeing, tmp_path):
    session = Session(seeing("gemma3"), 512, n_threads=1)
    path = tmp_path / "picture.png"
    path.write_bytes(b"")
    for url in (str(path), path.as_uri(), "https://example.invalid/a.png"):
        with pytest.raises(ValueError, match="opens no URL or path"):
            session.chat(asking(url_part(url)))
    for damaged in ("data:image/png;base64,@@", "data:image/png;base64,AAAA", data_url(FIRST)[:90]):
        with pytest.raises(ValueError, match="in message 0"):
            session.chat(asking(url_part(damaged)))


def test_dropped_turns_lose_their_pictures(seeing):
    messages = []
    for seed in range(12):
        messages += [*asking(Image(picture(seed)), "a"), {"role": "assistant", "content": "b"}]
    session = Session(seeing("gemma3"), 128, n_threads=1)
    result = session.chat(messages[:-1], max_tokens=2, drop_oldest=True).result()
    kept = 12 - result.dropped_messages // 2
    assert 0 < len({token for token in session.tokens if token < 0}) == kept < 12


def test_what_is_wrong_with_a_projector_is_named(tiny, tiny_paths, vision_paths, tmp_path):
    with pytest.raises(ValueError, match="mmproj"):
        Session(tiny).advance(prompt(FIRST))
    with pytest.raises(ValueError, match="mmproj"):
        Session(tiny).chat(asking(url_part(data_url(FIRST))))
    with pytest.raises(FileNotFoundError):
        Model(tiny_paths["plain"], mmproj=tmp_path / "none.gguf")
    (tmp_path / "cut.gguf").write_bytes(vision_paths["gemma3"][1].read_bytes()[:-3000])
    for path in (tiny_paths["plain"], tmp_path / "cut.gguf"):
        with pytest.raises(ModelLoadError, match=path.name):
            Model(vision_paths["gemma3"][0], mmproj=path)
    assert not tiny.has_vision


def test_an_engine_goes_on_while_a_picture_is_encoded_and_can_cancel_it(seeing, monkeypatch):
    began, aborted, encode = threading.Event(), threading.Event(), Projector.encode
    cancelled = threading.Event()

    def held(self, chunks, abort):
        began.set()
        assert cancelled.wait(PATIENCE)
        try:
            encode(self, chunks, abort)
        except AbortedError:
            aborted.set()
            raise

    monkeypatch.setattr(Projector, "encode", held)
    with Engine(seeing("qwen2vl"), 512, n_threads=1) as engine:
        slow = engine.submit(prompt(BEFORE, picture(17)), 2)
        assert began.wait(PATIENCE)
        assert len(engine.submit(BEFORE, 20).result(PATIENCE).tokens) == 20
        slow.cancel()
        assert slow.result(PATIENCE).finish_reason == "cancelled"
        cancelled.set()
        assert aborted.wait(PATIENCE)


def test_a_stored_conversation_spares_encoding_and_is_never_anothers(model, encoded):
    store, pixels = MemoryStore(2**24), picture(18)

    def turn(*parts):
        with Engine(model, 512, store=store, n_threads=1) as engine:
            result = engine.submit(prompt(*parts), 3, conversation="a").result(PATIENCE)
            engine.submit([1], 1).result(PATIENCE)  # by now the first has been written
        gc.collect()
        return result

    first = turn(BEFORE, pixels, AFTER)
    encoded.clear()
    second = turn(BEFORE, pixels, AFTER, first.tokens, [9])
    assert (second.cached_tokens, encoded) == (first.prompt_tokens + 2, [])
    other = turn(BEFORE, SECOND, AFTER)
    assert other.tokens == session_of(model, BEFORE, SECOND, AFTER).complete(3).result().tokens
    assert other.cached_tokens < len(BEFORE) + 30


def test_a_batch_takes_a_prompts_tokens(model, oracle):
    ctx, batch = Context(model, 512, 2, 1), Batch(512)
    ends = [
        batch.add(model.prompt_tokens(prompt(BEFORE, pixels, AFTER)), seq=seq)
        for seq, pixels in enumerate([FIRST, SECOND])
    ]
    ctx.decode(batch)
    for end, pixels in zip(ends, [FIRST, SECOND], strict=True):
        assert_close(ctx.logits(end), oracle.logits([BEFORE, pixels, AFTER]))
