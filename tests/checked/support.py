import gc
from concurrent.futures import ThreadPoolExecutor

N_VOCAB = 288


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def new_context(lib, model, **settings):
    params = lib.llama_context_default_params()
    for name, value in ({"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1} | settings).items():
        setattr(params, name, value)
    return lib.llama_init_from_model(model, params)


def decode(api, ctx, *ids):
    return api.lib.llama_decode(ctx, api.lib.llama_batch_get_one(api.tokens(*ids), len(ids)))


def new_chain(lib, *samplers):
    chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
    for sampler in samplers:
        lib.llama_sampler_chain_add(chain, sampler)
    return chain


def fill(batch, tokens, start=0, sequence=0):
    for at, token in enumerate(tokens):
        batch.token[at], batch.pos[at], batch.logits[at] = token, start + at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
    batch.n_tokens = len(tokens)
    return batch


def churn(api):
    """Free all that can be freed, and overwrite that memory. Returns what overwrote it."""
    gc.collect()
    api.array("char", 2**20)  # Dropping this much makes the checked `ffi` collect.
    return [api.tokens(*[7] * n) for n in range(1, 64)] + [b"Z" * n for n in range(200)]
