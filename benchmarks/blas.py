"""Tokens a second without OpenBLAS and with it: `python -m benchmarks.blas MODEL.gguf ...`.

It needs a llama.cpp that was built with OpenBLAS, and sends that every product that it can take.
pyllama acts on PYLLAMA_BLAS once, so each side has a process of its own, and they take turns.
"""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.workloads import prompt, timed
from pyllama import Batch, Context, Model, system_info

BATCHES = (1, 64, 128, 512)
LEAST_TURNS, LEAST_SECONDS = 2, 1.5  # for each size of batch, whose best time counts


@functools.cache
def context(path: str, switch: str) -> Context:
    os.environ["PYLLAMA_BLAS"] = switch
    return Context(Model(path), n_ctx=max(BATCHES), n_threads=system_info().default_threads)


def seconds(path: str, switch: str, size: int) -> float:
    ctx, batch = context(path, switch), Batch(size)
    batch.add(prompt(0, size))
    ctx.memory.clear()
    return timed(lambda: ctx.decode(batch))


def row(path: str) -> str:
    spawn, cells = multiprocessing.get_context("spawn"), [Path(path).stem]
    with ProcessPoolExecutor(1, spawn) as without, ProcessPoolExecutor(1, spawn) as with_it:
        for size in BATCHES:
            before: list[float] = []
            after: list[float] = []
            while len(before) < LEAST_TURNS or sum(before + after) < LEAST_SECONDS:
                before.append(without.submit(seconds, path, "0", size).result())
                after.append(with_it.submit(seconds, path, "1", size).result())
            cells.append(f"{size / min(before):,.0f} → {size / min(after):,.0f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    if "OpenBLAS" not in (device.description for device in system_info().devices):
        sys.exit("This llama.cpp has no OpenBLAS; docs/building.md says how to add it.")
    print("| Model |", " | ".join(f"Batch of {size}" for size in BATCHES), "|")
    print("|---" * (1 + len(BATCHES)) + "|")
    for path in sys.argv[1:]:
        print(row(path), flush=True)


if __name__ == "__main__":
    main()
