"""Tokens a second without OpenBLAS and with it: `python -m benchmarks.blas MODEL.gguf ...`.

It needs a llama.cpp that was built with OpenBLAS, and sends that every product that it can take.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.workloads import prompt, timed
from pyllama import Batch, Context, Model, system_info

BATCHES = (1, 64, 128, 512)
SECONDS = 1  # a batch is repeated for this long, and its best time counts


def rates(path: str, switch: str) -> list[float]:
    os.environ["PYLLAMA_BLAS"] = switch
    ctx = Context(Model(path), n_ctx=max(BATCHES), n_threads=system_info().default_threads)

    def rate(size: int) -> float:
        batch, times = Batch(size), []
        batch.add(prompt(0, size))
        while sum(times) < SECONDS:
            ctx.memory.clear()
            times.append(timed(lambda: ctx.decode(batch)))
        return size / min(times)

    return list(map(rate, BATCHES))


def in_new_process(path: str, switch: str) -> list[float]:
    """pyllama acts on the switch only once in a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(rates, path, switch).result()


def main() -> None:
    if "OpenBLAS" not in (device.description for device in system_info().devices):
        sys.exit("This llama.cpp has no OpenBLAS; docs/building.md says how to add it.")
    print("| Model |", " | ".join(f"Batch of {size}" for size in BATCHES), "|")
    print("|---" * (1 + len(BATCHES)) + "|")
    for path in sys.argv[1:]:
        pairs = zip(in_new_process(path, "0"), in_new_process(path, "1"), strict=True)
        cells = (f"{without:,.0f} → {with_it:,.0f}" for without, with_it in pairs)
        print(f"| {Path(path).stem} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
