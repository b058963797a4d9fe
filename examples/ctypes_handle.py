"""ctypes pointers under the ownership layer: `python ctypes_handle.py MODEL.gguf`.

The layer knows nothing of llama.cpp or CFFI, so it gives any binding's handles the same rules.
This binds the llama.cpp that LLAMA_CPP_PREFIX names, or else pyllama's own, which the pure
installation lacks.
"""

import ctypes
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor

from pyllama import bindgen
from pyllama.errors import WrongThreadError
from pyllama.ownership import Handle, SharedHandle, borrows, reads

if not (prefix := os.environ.get("LLAMA_CPP_PREFIX")):
    from pyllama.raw import build

    prefix = build.prefix
llama = types.ModuleType("llama")
exec(bindgen.generate(prefix, "ctypes").text, vars(llama))


class Model(SharedHandle):
    """Any thread may use it, at any time."""

    def __init__(self, path):
        params = llama.llama_model_default_params()
        pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise OSError(f"cannot load {path}")
        super().__init__(pointer, llama.llama_model_free)

    @reads
    def tokenize(self, pointer, text):
        vocab, tokens = llama.llama_model_get_vocab(pointer), (llama.llama_token * 64)()
        return tokens[: llama.llama_tokenize(vocab, text, len(text), tokens, 64, True, False)]

    @reads
    def piece(self, pointer, token):
        vocab, piece = llama.llama_model_get_vocab(pointer), ctypes.create_string_buffer(256)
        return piece[: llama.llama_token_to_piece(vocab, token, piece, 256, 0, False)]


class Context(Handle):
    """Belongs to one thread at a time, and keeps its model's memory alive."""

    def __init__(self, model):
        params = llama.llama_context_default_params()
        params.n_threads = params.n_threads_batch = 1
        with model.pointer() as weights:
            self._n_vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights))
            pointer = llama.llama_init_from_model(weights, params)
        super().__init__(pointer, llama.llama_free, depends_on=[model])

    @borrows
    def likeliest_after(self, pointer, tokens):
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(pointer, llama.llama_batch_get_one(array, len(array))) != 0:
            raise RuntimeError("decoding failed")
        logits = llama.llama_get_logits_ith(pointer, -1)[: self._n_vocab]
        return logits.index(max(logits))


def continuation(model, parcel):
    pending, text = model.tokenize(b"The capital of France is"), b""
    with parcel.receive() as ctx:
        for _ in range(16):
            pending = [ctx.likeliest_after(pending)]
            text += model.piece(pending[0])
    return text.decode(errors="replace")


llama.llama_backend_init()
with Model(sys.argv[1]) as model, ThreadPoolExecutor(1) as worker:
    ctx = Context(model)
    try:
        worker.submit(ctx.likeliest_after, [0]).result()
    except WrongThreadError as error:
        print(f"refused: {error}", file=sys.stderr)
    print(worker.submit(continuation, model, ctx.send()).result())
