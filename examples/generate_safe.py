"""Greedy generation through the safe API: `python generate_safe.py MODEL.gguf`."""

import sys

from pyllama import Batch, Context, Model, Sampler, Sampling

with (
    Model(sys.argv[1]) as model,
    Context(model, n_ctx=256, n_threads=1) as ctx,
    Sampler(model, Sampling(temperature=0)) as sampler,
):
    batch = Batch(64)
    pending, text = model.tokenize("The capital of France is"), b""
    for _ in range(16):
        batch.clear()
        batch.add(pending)
        ctx.decode(batch)
        pending = [sampler.sample(ctx, -1)]
        text += model.pieces[pending[0]]
    print(text.decode(errors="replace"))
