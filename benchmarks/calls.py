"""What the safe and the checked API add to a raw call."""

import os
import statistics
import subprocess
import sys
import timeit
from typing import Any

from benchmarks import workloads as work
from benchmarks.startup import TIMED
from benchmarks.workloads import Figures
from pyllama import Context, Model, checked, raw
from pyllama.raw import lib


def safe_call(model: str) -> Figures:
    """Time the cheapest safe method, where the ownership check is the largest share of the cost."""
    ctx = Context(Model(model), n_threads=1)
    calls = {"raw": "lib.llama_memory_seq_pos_max(raw_memory, 0)", "safe": "memory.length(0)"}
    with ctx.memory.pointer() as raw_memory:
        names = {"lib": lib, "memory": ctx.memory, "raw_memory": raw_memory}
        return _best_times(
            {name: timeit.Timer(each, globals=names) for name, each in calls.items()}
        )


def checked_call(model: str) -> Figures:
    """What the checked API adds to the raw one, on the same objects."""
    path, calls = os.fsencode(model), checked.lib
    weights = calls.llama_model_load_from_file(path, calls.llama_model_default_params())
    ctx = calls.llama_init_from_model(weights, calls.llama_context_default_params())
    one, other = calls.llama_sampler_init_greedy(), calls.llama_sampler_init_greedy()
    handles = {"ctx": ctx, "one": one, "other": other}
    statements = {"one": "lib.llama_n_ctx(ctx)", "two": "lib.llama_sampler_copy(one, other)"}
    ours = {"lib": calls, **handles}
    bare = {"lib": lib, **{name: checked.bare(each) for name, each in handles.items()}}
    times = _best_times(
        {
            f"{api} {name}": timeit.Timer(statement, globals=names)
            for name, statement in statements.items()
            for api, names in (("checked", ours), ("raw", bare))
        }
    )
    extra = {name: times[f"checked {name}"] - times[f"raw {name}"] for name in statements}
    after_raw = "import pyllama.raw\n" + TIMED.format("from pyllama.checked import lib")
    imports = (subprocess.check_output([sys.executable, "-c", after_raw]) for _ in range(7))
    return extra | {"import": min(map(float, imports))}


def checked_loop(model: str) -> Figures:
    """The median time of a step of a C-style loop. The two APIs take turns on one context."""
    calls, params = checked.lib, lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    weights = calls.llama_model_load_from_file(os.fsencode(model), lib.llama_model_default_params())
    ctx, vocab = calls.llama_init_from_model(weights, params), calls.llama_model_get_vocab(weights)
    chain = calls.llama_sampler_chain_init(calls.llama_sampler_chain_default_params())
    for stage in (calls.llama_sampler_init_top_k(40), calls.llama_sampler_init_dist(0)):
        calls.llama_sampler_chain_add(chain, stage)

    def step(api: Any, token: int, piece: Any) -> int:
        tokens = api.ffi.new("llama_token[]", [token])
        assert api.lib.llama_decode(ctx, api.lib.llama_batch_get_one(tokens, 1)) == 0
        token = api.lib.llama_sampler_sample(chain, ctx, -1)
        api.ffi.unpack(piece, api.lib.llama_token_to_piece(vocab, token, piece, 256, 0, True))
        return token

    token, piece = 1, checked.ffi.new("char[]", 256)
    times: dict[str, list[float]] = {"checked": [], "raw": []}
    for turn in range(800):
        if turn % 100 == 0:
            lib.llama_memory_clear(lib.llama_get_memory(ctx), False)
        name, api = ("checked", checked) if turn % 4 in (0, 3) else ("raw", raw)
        start = timeit.default_timer()
        token = step(api, token, piece)
        times[name].append(timeit.default_timer() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def _best_times(timers: dict[str, timeit.Timer]) -> Figures:
    """The best time of a single call, for each timer.

    The timers take turns, so that a spell of load on the machine does not slow only one of them.
    """
    rounds = [{name: each.timeit(10_000) for name, each in timers.items()} for _ in range(30)]
    return {name: min(each[name] for each in rounds) / 10_000 for name in timers}


if __name__ == "__main__":
    work.main(safe_call, checked_call, checked_loop)
