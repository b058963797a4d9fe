"""llama-cpp-python's turn at each workload. It runs in an environment of its own."""

from itertools import islice

from llama_cpp import Llama, LlamaRAMCache

from benchmarks import workloads as work
from benchmarks.workloads import Figures, best_of, prompt, timed


def _load(model: str, threads: int, flash: bool) -> Llama:
    llama = Llama(
        model,
        n_ctx=work.N_CTX,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )
    _stream(llama, 88, 8, "greedy")
    return llama


def _stream(llama: Llama, user: int, count: int, sampling: str) -> None:
    """Through `generate`, its lowest and quickest way."""
    temperature = 0.0 if sampling == "greedy" else 0.8
    for token in islice(llama.generate(prompt(user), temp=temperature, repeat_penalty=1.0), count):
        llama.detokenize([token])


def session(model: str, threads: int, flash: bool, sampling: str) -> Figures:
    llama = _load(model, threads, flash)
    return {"seconds": timed(lambda: _stream(llama, 0, work.ONE_STREAM, sampling))}


def beside(model: str, flash: bool, neighbour: str) -> Figures:
    llama = _load(model, 1, flash)
    with work.busy(neighbour):
        return {"seconds": timed(lambda: _stream(llama, 0, work.ONE_STREAM, "greedy"))}


def users(model: str, threads: int, flash: bool) -> Figures:
    llama = _load(model, threads, flash)

    def one_after_another() -> None:
        for user in range(work.USERS):
            _stream(llama, user, work.EACH_USER, "greedy")

    return {"seconds": timed(one_after_another)}


def turns(model: str, threads: int, flash: bool, ram_cache: bool) -> Figures:
    llama = _load(model, threads, flash)
    if ram_cache:
        llama.set_cache(LlamaRAMCache(8 << 30))
    sampled: list[int] = []
    generate = llama.generate

    def recording(*args, **kwargs):  # type: ignore[no-untyped-def]
        for token in generate(*args, **kwargs):
            sampled.append(token)
            yield token

    llama.generate = recording

    def answer(user: int, history: list[int]) -> list[int]:
        sampled.clear()
        # Only this call uses the cache, and it does not return the tokens.
        llama.create_completion(history, max_tokens=work.TURN, temperature=0.0, repeat_penalty=1.0)
        return sampled[: work.TURN]

    return work.later_turns(answer)


def plumbing(model: str, threads: int, flash: bool) -> Figures:
    llama, text = _load(model, threads, flash), work.prose(100_000)
    tokens = llama.tokenize(text.encode())
    llama.reset()
    llama.eval(prompt(0, work.SAVED_TOKENS))
    return {
        "tokenize": best_of(5, lambda: llama.tokenize(text.encode())),
        "detokenize": best_of(5, lambda: llama.detokenize(tokens).decode()),
        "state": best_of(5, lambda: llama.load_state(llama.save_state())),
    }


if __name__ == "__main__":
    work.main({case.__name__: case for case in [session, beside, users, turns, plumbing]})  # type: ignore[attr-defined, misc]
