"""Pictures whose tokens attend to each other, and so must fit in one micro-batch."""

import pytest

from pyllama import Context, Engine, Image, Model, Session
from tests.core.sampling.llama_chain import IS_PINNED
from tests.core.support import assert_close
from tests.generating import PATIENCE
from tests.pictures import Oracle, picture

PHOTO = Image(picture(1, 800, 600))


@pytest.fixture
def load(vision_paths):
    return lambda kind, **params: Model(
        vision_paths[kind][0], mmproj=vision_paths[kind][1], **params
    )


def cells(model, image=PHOTO):
    return sum(token < 0 for token in model.prompt_tokens([image]))


@pytest.mark.parametrize(("limit", "n_ubatch"), [(None, 512), (300, 512), (1120, 1120)])
def test_a_photo_on_default_settings(load, limit, n_ubatch):
    model = load("gemma4", max_image_tokens=limit)
    own = 512 if IS_PINNED else 280  # the older llama.cpp has a lower limit itself
    assert 0.9 * (limit or own) < cells(model) <= (limit or own)
    assert Context(model).n_ubatch == n_ubatch
    messages = [{"role": "user", "content": [PHOTO]}]
    with Session(model, n_threads=1) as session, Engine(model, n_threads=1) as engine:
        answer = session.chat(messages, max_tokens=2).result().tokens
        assert engine.chat(messages, max_tokens=2).result(PATIENCE).tokens == answer


def test_a_small_picture_gives_what_mtmd_gives(load, vision_paths):
    session, pixels = Session(load("gemma4"), n_threads=1), picture(2, 160, 120)
    session.advance([[1], Image(pixels), [2]])
    with Oracle(*vision_paths["gemma4"]) as oracle:
        assert_close(session.logits(), oracle.logits([[1], pixels, [2]]))


@pytest.mark.parametrize("kind", ["gemma3", "qwen2vl"])
def test_other_projectors_keep_their_sizes_and_the_micro_batch(load, vision_paths, kind):
    with Oracle(*vision_paths[kind]) as oracle:
        _, (size, _), _ = oracle.layout(picture(1, 800, 600))
    assert cells(load(kind)) == size
    assert Context(load(kind, max_image_tokens=4096)).n_ubatch == 512


def test_the_advice_for_a_smaller_micro_batch_can_be_followed(load):
    model = load("gemma4")
    size = cells(model)
    with pytest.raises(ValueError, match=rf"{size} tokens at once.* give n_ubatch, n_batch"):
        Session(model, n_threads=1, n_batch=256).advance([PHOTO])
    Session(model, n_threads=1, n_batch=size, n_ubatch=size).advance([PHOTO])


def test_a_picture_too_thin_to_scale(load):
    with pytest.raises(ValueError, match="20000x8; crop"):
        cells(load("gemma4"), Image(picture(1, 20000, 8)))
