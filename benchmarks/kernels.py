"""The rates of llama.cpp's kernels, and those of the machine as NumPy finds them."""

import os
from typing import Any

from benchmarks import workloads as work
from benchmarks.workloads import Figures, prompt, timed


def machine(threads: int) -> Figures:
    """The best of several products in single precision: of two matrices, and with a vector."""
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)  # NumPy reads it when it is imported
    import numpy as np

    square = np.random.default_rng(0).random((2048, 2048), np.float32)
    other, product = square.copy(), np.empty_like(square)
    multiplying = min(timed(lambda: np.matmul(square, other, out=product)) for _ in range(12))
    tall = np.ones((1 << 18, 2048), np.float32)  # 2 GB, which no cache holds
    streaming = min(timed(lambda: tall @ square[0]) for _ in range(6))
    return {"flops": 2 * 2048**3 / multiplying, "bytes_per_second": tall.nbytes / streaming}


def model(model: str, threads: int, length: int, count: int, **settings: Any) -> Figures:
    """Read a prompt of `length` tokens, and then write `count` tokens one at a time."""
    from pyllama import Batch, Context, Model  # not above, since it imports NumPy

    def decode(tokens: list[int]) -> None:
        batch = Batch(len(tokens))
        batch.add(tokens)
        ctx.decode(batch)

    with Model(model) as loaded:
        ctx = Context(loaded, n_ctx=work.cells(1, length + count), n_threads=threads, **settings)
        decode(prompt(work.WARM_UP_USER, 8))
        ctx.memory.clear()
        reading = timed(lambda: decode(prompt(0, length)))
        writing = sum(timed(lambda: decode([20])) for _ in range(count))
        # A prompt's token meets neither the embeddings, which in these models also give the
        # logits, nor the last layer's feed-forward matrices. A written token reads every weight.
        about = loaded.metadata
        feed_forward = int(about[about["general.architecture"] + ".feed_forward_length"])
        multiplied = loaded.n_params - loaded.n_embd * (loaded.n_vocab + 3 * feed_forward)
        return {
            "seconds": reading,
            "writing": writing,
            "flops": 2 * multiplied * length / reading,
            "bytes_per_second": loaded.size * count / writing,
        }


if __name__ == "__main__":
    work.main(machine, model)
