"""mtmd's rows of the table of handles, on a tiny projector."""

from types import SimpleNamespace

import numpy as np
import pytest

from pyllama import ClosedError, MovedError, WrongThreadError
from pyllama.checked import ffi, lib, send
from pyllama.ownership import live_resources
from tests.checked.support import elsewhere
from tests.pictures import marker_text, picture

CELLS, WIDTH = 9, 64
needs_batches = pytest.mark.skipif(
    not hasattr(lib, "mtmd_batch_init"), reason="this llama.cpp has no mtmd_batch"
)


def load(paths):
    model = lib.llama_model_load_from_file(bytes(paths[0]), lib.llama_model_default_params())
    params = lib.mtmd_context_params_default()
    params.n_threads, params.warmup = 1, False
    projector = lib.mtmd_init_from_file(bytes(paths[1]), model, params)
    lib.llama_model_free(model)  # put off, since the projector reads its vocabulary
    return projector


def tokenize(projector, chunks, seed=0):
    """The picture's own chunk. Its bitmap is not needed afterwards."""
    bitmap = lib.mtmd_bitmap_init(32, 24, picture(seed).tobytes())
    assert lib.mtmd_tokenize(projector, chunks, marker_text(), [bitmap], 1) == 0
    lib.mtmd_bitmap_free(bitmap)
    return lib.mtmd_input_chunks_get(chunks, 1)


def rows(pointer):
    return np.frombuffer(ffi.buffer(pointer, 4 * CELLS * WIDTH), np.float32).copy()


def encode(projector, chunk):
    assert lib.mtmd_encode_chunk(projector, chunk) == 0
    return rows(lib.mtmd_get_output_embd(projector))


@pytest.fixture
def it(vision_paths):
    projector, chunks = load(vision_paths["gemma3"]), lib.mtmd_input_chunks_init()
    yield SimpleNamespace(projector=projector, chunks=chunks, chunk=tokenize(projector, chunks))
    lib.mtmd_input_chunks_free(chunks)
    lib.mtmd_free(projector)


def test_a_projector_keeps_its_model(vision_paths):
    before = live_resources().get("llama_model", 0)
    projector = load(vision_paths["gemma3"])
    assert live_resources()["llama_model"] == before + 1
    lib.mtmd_free(projector)
    assert live_resources().get("llama_model", 0) == before
    with pytest.raises(ClosedError):
        lib.mtmd_support_vision(projector)


def test_a_projector_has_one_output_and_so_one_thread(it):
    expected = encode(it.projector, it.chunk)
    with pytest.raises(WrongThreadError):
        elsewhere(lib.mtmd_get_output_embd, it.projector)

    def work(parcels):
        projector, chunk = (each.receive() for each in parcels)
        found = encode(projector, chunk)
        lib.mtmd_input_chunk_free(chunk)
        return found, send(projector)

    found, back = elsewhere(work, [send(it.projector), send(lib.mtmd_input_chunk_copy(it.chunk))])
    back.receive()
    assert np.array_equal(found, expected)


def test_a_chunk_goes_with_its_list_but_a_copy_stays(it):
    expected, copy = encode(it.projector, it.chunk), lib.mtmd_input_chunk_copy(it.chunk)
    cells = lib.mtmd_input_chunk_get_tokens_image(it.chunk)
    with pytest.raises(MovedError):
        lib.mtmd_input_chunk_free(it.chunk)
    tokenize(it.projector, it.chunks, seed=1)
    with pytest.raises(ClosedError, match="a later call of mtmd_tokenize"):
        encode(it.projector, it.chunk)
    with pytest.raises(ClosedError, match="a later call of mtmd_tokenize"):
        lib.mtmd_image_tokens_get_n_tokens(cells)
    assert np.array_equal(encode(it.projector, copy), expected)
    lib.mtmd_input_chunk_free(copy)


def test_a_freed_bitmap_is_refused_inside_an_array(it):
    bitmap = lib.mtmd_bitmap_init(32, 24, picture(0).tobytes())
    lib.mtmd_bitmap_free(bitmap)
    with pytest.raises(ClosedError):
        lib.mtmd_tokenize(it.projector, it.chunks, marker_text(), [bitmap], 1)


@needs_batches
def test_a_batch_keeps_its_projector_and_its_chunks(vision_paths):
    projector, chunks = load(vision_paths["gemma3"]), lib.mtmd_input_chunks_init()
    batch = lib.mtmd_batch_init(projector)
    chunk = tokenize(projector, chunks)
    assert lib.mtmd_batch_add_chunk(batch, chunk) == 0
    lib.mtmd_input_chunks_free(chunks)
    lib.mtmd_free(projector)
    assert lib.mtmd_batch_encode(batch) == 0
    lib.mtmd_batch_free(batch)


@needs_batches
def test_a_batch_is_refused_once_its_chunk_is_gone(it):
    batch = lib.mtmd_batch_init(it.projector)
    assert lib.mtmd_batch_add_chunk(batch, it.chunk) == 0
    tokenize(it.projector, it.chunks, seed=1)
    with pytest.raises(ClosedError, match="a later call of mtmd_tokenize"):
        lib.mtmd_batch_encode(batch)
    lib.mtmd_batch_free(batch)
