"""Greedy generation through the raw CFFI binding: `python generate_raw.py MODEL.gguf`."""

import os
import sys

from pyllama.raw import ffi, lib

PROMPT = b"The capital of France is"

lib.llama_backend_init()
model = lib.llama_model_load_from_file(os.fsencode(sys.argv[1]), lib.llama_model_default_params())
if not model:
    sys.exit(f"cannot load {sys.argv[1]}")
vocab = lib.llama_model_get_vocab(model)
params = lib.llama_context_default_params()
params.n_threads = params.n_threads_batch = 1
ctx = lib.llama_init_from_model(model, params)
batch = lib.llama_batch_ext_init(ctx)
sampler = lib.llama_sampler_init_greedy()

tokens = ffi.new("llama_token[]", 64)
count = lib.llama_tokenize(vocab, PROMPT, len(PROMPT), tokens, len(tokens), True, False)
piece = ffi.new("char[]", 256)
pending, position, text = list(tokens[0:count]), ffi.new("llama_pos *"), b""
for _ in range(16):
    lib.llama_batch_ext_clear(batch)
    for token in pending:
        index = lib.llama_batch_ext_add_token(batch, 0, token)
        lib.llama_batch_ext_set_pos(batch, index, position)
        position[0] += 1
    lib.llama_batch_ext_set_output_logits(batch, index, True)
    if lib.llama_process(ctx, lib.LLAMA_PROCESS_TYPE_DECODE, batch) != 0:
        sys.exit("decoding failed")
    pending = [lib.llama_sampler_sample(sampler, ctx, -1)]
    text += ffi.unpack(piece, lib.llama_token_to_piece(vocab, pending[0], piece, 256, 0, False))
print(text.decode(errors="replace"))

lib.llama_sampler_free(sampler)
lib.llama_batch_ext_free(batch)
lib.llama_free(ctx)
lib.llama_model_free(model)
