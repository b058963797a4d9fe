"""Training, which has no safe wrapper, on the checked C API: `python train_checked.py [F32.gguf]`.

With no argument it trains the tiny test model. The weights change in memory, not in the file.
A handle that is used after its free, or on the wrong thread, raises here instead of crashing.
"""

import os
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from pyllama.checked import ffi, lib
from pyllama.testing import write_tiny_model

TEXT = b"The quick brown fox jumps over the lazy dog. " * 40
LENGTH = 256  # llama.cpp rounds a context up to a multiple of this

with ExitStack() as cleanup:
    folder = cleanup.enter_context(TemporaryDirectory())
    path = sys.argv[1] if len(sys.argv) > 1 else write_tiny_model(f"{folder}/tiny.gguf")

    lib.llama_backend_init()
    model_params = lib.llama_model_default_params()
    model_params.load_mode = lib.LLAMA_LOAD_MODE_NONE  # mapped weights are read-only
    model = lib.llama_model_load_from_file(os.fsencode(path), model_params)
    if not model:
        sys.exit(f"cannot load {path}")
    cleanup.callback(lib.llama_model_free, model)

    params = lib.llama_context_default_params()
    # The weights for keys and values learn only if the whole context is decoded in one piece.
    params.n_ctx = params.n_batch = params.n_ubatch = LENGTH
    params.type_k = params.type_v = lib.GGML_TYPE_F32  # the backward pass cannot read F16
    params.n_threads = params.n_threads_batch = 1
    ctx = lib.llama_init_from_model(model, params)
    cleanup.callback(lib.llama_free, ctx)

    # One example, in which each token's label is the token after it.
    vocab, tokens = lib.llama_model_get_vocab(model), ffi.new("llama_token[]", len(TEXT) + 2)
    if lib.llama_tokenize(vocab, TEXT, len(TEXT), tokens, len(tokens), True, False) <= LENGTH:
        sys.exit(f"the text must have more than {LENGTH} tokens")
    dataset = lib.ggml_opt_dataset_init(lib.GGML_TYPE_I32, lib.GGML_TYPE_I32, LENGTH, LENGTH, 1, 1)
    cleanup.callback(lib.ggml_opt_dataset_free, dataset)
    size = LENGTH * ffi.sizeof("llama_token")
    lib.ggml_backend_tensor_set(lib.ggml_opt_dataset_data(dataset), tokens, 0, size)
    lib.ggml_backend_tensor_set(lib.ggml_opt_dataset_labels(dataset), tokens + 1, 0, size)

    @ffi.callback("ggml_opt_get_optimizer_params")
    def optimizer_params(user_data):
        chosen = lib.ggml_opt_get_default_optimizer_params(ffi.NULL)
        chosen.adamw.alpha = 0.01  # the learning rate; a real model needs about 1e-5
        return chosen

    @ffi.callback("llama_opt_param_filter")
    def is_trained(tensor, user_data):
        return True

    training = ffi.new("struct llama_opt_params *")
    training.param_filter, training.get_opt_pars = is_trained, optimizer_params
    training.optimizer_type = lib.GGML_OPT_OPTIMIZER_TYPE_ADAMW
    lib.llama_opt_init(ctx, model, training[0])

    result, loss = lib.ggml_opt_result_init(), ffi.new("double *")
    cleanup.callback(lib.ggml_opt_result_free, result)
    for step in range(1, 11):
        lib.ggml_opt_result_reset(result)
        lib.llama_opt_epoch(ctx, dataset, result, ffi.NULL, 1, ffi.NULL, ffi.NULL)
        lib.ggml_opt_result_loss(result, loss, ffi.NULL)
        print(f"step {step}: loss {loss[0]:.3f}")
