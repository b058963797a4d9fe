"""Pictures, tiny models that see them, and what mtmd's own helpers compute for them."""

import base64
import contextlib
import io

import numpy as np

from pyllama.raw import ffi, lib
from pyllama.testing.models.projector import write_tiny_projector, write_tiny_vision_model


def picture(seed, width=32, height=24):
    """An RGB array of coloured squares, which stay distinct when they are scaled."""
    colours = np.random.RandomState(seed).randint(256, size=(6, 6, 3)).astype(np.uint8)
    rows, columns = np.arange(height) * 6 // height, np.arange(width) * 6 // width
    return np.ascontiguousarray(colours[rows][:, columns])


def circle(colour, size=256):
    """A disc of an RGB colour on white."""
    y, x = np.indices((size, size)) - size / 2
    inside = np.hypot(x, y) < size / 3
    return np.where(inside[..., None], colour, 255).astype(np.uint8)


def data_url(pixels):
    import PIL.Image

    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_vision_pair(folder, kind):
    """The paths of a text model and of its projector."""
    return (
        write_tiny_vision_model(folder / f"{kind}.gguf", kind),
        write_tiny_projector(folder / f"mmproj-{kind}.gguf", kind),
    )


def marker_text():
    """What `mtmd_tokenize` takes for one picture alone."""
    marker = lib.mtmd_default_marker()
    text = ffi.new("mtmd_input_text *", {"text": marker, "parse_special": True})
    if hasattr(text, "text_len"):  # older builds have none
        text.text_len = len(ffi.string(marker))
    return text


class Oracle:
    """Evaluates prompts on the raw API, where mtmd lays out and decodes each picture itself.

    A prompt is a list of RGB arrays and lists of token ids. Nothing is added to it, not even BOS.
    """

    def __init__(self, model_path, projector_path):
        self._model = lib.llama_model_load_from_file(
            bytes(model_path), lib.llama_model_default_params()
        )
        assert self._model
        params = lib.mtmd_context_params_default()
        params.n_threads, params.warmup, params.use_gpu = 1, False, False
        self._projector = lib.mtmd_init_from_file(bytes(projector_path), self._model, params)
        assert self._projector
        self._n_vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self._model))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        lib.mtmd_free(self._projector)
        lib.llama_model_free(self._model)

    def layout(self, pixels):
        """A picture's chunks: a list of ids for text, and (cells, positions) for a tile."""
        with self._chunks(pixels) as chunks:
            return [_describe(chunk) for chunk in chunks]

    def logits(self, prompt):
        """The logits after the whole prompt, from a fresh context."""
        params = lib.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = 1024
        params.n_threads = params.n_threads_batch = 1
        context = lib.llama_init_from_model(self._model, params)
        assert context
        try:
            position = 0
            for part in prompt:
                evaluate = self._picture if isinstance(part, np.ndarray) else _text
                position = evaluate(context, part, position)
            row = lib.llama_get_logits_ith(context, -1)
            return np.frombuffer(ffi.buffer(row, 4 * self._n_vocab), np.float32).copy()
        finally:
            lib.llama_free(context)

    def _picture(self, context, pixels, position):
        after = ffi.new("llama_pos *", position)
        with self._chunks(pixels) as chunks:
            for chunk in chunks:
                arguments = (self._projector, context, chunk, after[0], 0, 1024, True, after)
                assert lib.mtmd_helper_eval_chunk_single(*arguments) == 0
        return after[0]

    @contextlib.contextmanager
    def _chunks(self, pixels):
        bitmap = lib.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], pixels.tobytes())
        chunks = lib.mtmd_input_chunks_init()
        try:
            assert lib.mtmd_tokenize(self._projector, chunks, marker_text(), [bitmap], 1) == 0
            count = lib.mtmd_input_chunks_size(chunks)
            yield [lib.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        finally:
            lib.mtmd_input_chunks_free(chunks)
            lib.mtmd_bitmap_free(bitmap)


def _text(context, tokens, position):
    if not tokens:
        return position
    # Without positions llama.cpp goes on from the last one, which is too early after M-RoPE cells.
    batch = lib.llama_batch_init(len(tokens), 0, 1)
    try:
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index == len(tokens) - 1
        assert lib.llama_decode(context, batch) == 0
    finally:
        lib.llama_batch_free(batch)
    return position + len(tokens)


def _describe(chunk):
    if lib.mtmd_input_chunk_get_type(chunk) != lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return lib.mtmd_input_chunk_get_n_tokens(chunk), lib.mtmd_input_chunk_get_n_pos(chunk)
    count = ffi.new("size_t *")
    return list(lib.mtmd_input_chunk_get_tokens_text(chunk, count)[0 : count[0]])
