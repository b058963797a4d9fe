"""llama-cpp-python's side of the trials. It runs in a virtual environment of its own."""

from itertools import islice

from llama_cpp import Llama

from benchmarks import workloads as work
from benchmarks.workloads import Figures, prompt, timed


def _stream(llama: Llama, user: int, count: int) -> None:
    """Stream through `generate`, which is llama-cpp-python's lowest and fastest interface."""
    for token in islice(llama.generate(prompt(user), temp=0.0, repeat_penalty=1.0), count):
        llama.detokenize([token])


def stream(
    model: str, threads: int, count: int, flash: bool, neighbour: str | None = None
) -> Figures:
    llama = Llama(
        model,
        n_ctx=work.N_CTX,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )
    with work.busy(neighbour):
        _stream(llama, work.WARM_UP_USER, 8)
        return {"seconds": timed(lambda: _stream(llama, 0, count))}


if __name__ == "__main__":
    work.main(stream)
