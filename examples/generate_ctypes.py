"""Greedy generation through a generated ctypes module: `python generate_ctypes.py MODEL.gguf`.

A project would run `pyllama bindgen --backend ctypes -o llama.py` once, and `import llama`. So that
this example leaves nothing behind, it generates the module in memory. It binds the llama.cpp
that LLAMA_CPP_PREFIX names, or else pyllama's own, which the pure installation lacks.
"""

import ctypes
import os
import sys
import types

from pyllama import bindgen

PROMPT = b"The capital of France is"

if not (prefix := os.environ.get("LLAMA_CPP_PREFIX")):
    from pyllama.raw import build

    prefix = build.prefix
llama = types.ModuleType("llama")
exec(bindgen.generate(prefix, "ctypes").text, vars(llama))

silence = llama.ggml_log_callback(lambda level, text, user_data: None)
llama.llama_log_set(silence, None)

llama.llama_backend_init()
path = os.fsencode(sys.argv[1])
model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
if not model:
    sys.exit(f"cannot load {sys.argv[1]}")
vocab = llama.llama_model_get_vocab(model)
params = llama.llama_context_default_params()
params.n_threads = params.n_threads_batch = 1
ctx = llama.llama_init_from_model(model, params)
sampler = llama.llama_sampler_init_greedy()

tokens = (llama.llama_token * 64)()
count = llama.llama_tokenize(vocab, PROMPT, len(PROMPT), tokens, len(tokens), True, False)
piece = ctypes.create_string_buffer(256)
text = b""
for _ in range(16):
    if llama.llama_decode(ctx, llama.llama_batch_get_one(tokens, count)) != 0:
        sys.exit("decoding failed")
    tokens[0], count = llama.llama_sampler_sample(sampler, ctx, -1), 1
    text += piece[: llama.llama_token_to_piece(vocab, tokens[0], piece, 256, 0, False)]
print(text.decode(errors="replace"))

llama.llama_sampler_free(sampler)
llama.llama_free(ctx)
llama.llama_model_free(model)
