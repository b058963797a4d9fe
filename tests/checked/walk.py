"""Random sequences of calls to `llama.h`, on live, freed and ill-matched objects.

    python -m tests.checked.walk cffi|ctypes FOLDER FIRST_SEED N_WALKS N_STEPS

Each walk runs in a fork, on a tiny model of a kind that its seed chooses. Any call may be refused,
but none may crash or reach an assertion. It prints JSON: the failures, each with its last calls,
and how many calls C was given.
"""

import collections
import contextlib
import fnmatch
import functools
import json
import mmap
import random
import sys

from pyllama.bindgen.checks.matching import parameters_of, struct_name, target_of
from pyllama.bindgen.checks.pieces import integer_range
from pyllama.bindgen.python_text import python_type
from tests.checked.sweep import start
from tests.checked.world import FLOATS, REFUSALS, NoValue, World, boundaries, in_child
from tests.models import KINDS

# How often a function is chosen, where that is not 1. The quantizer would take most of the time,
# and the inputs of layers are a known gap (docs/limits.md).
WEIGHTS = {
    "llama_decode": 40,
    "llama_encode": 6,
    "llama_process": 12,
    "llama_sampler_sample": 25,
    "llama_sampler_chain_add": 15,
    "llama_sampler_accept": 6,
    "llama_init_from_model": 5,
    "llama_batch_ext_add_token": 10,
    "llama_batch_ext_set_pos": 10,
    "llama_get_logits*": 5,
    "llama_memory_seq_*": 4,
    "llama_state_*_data*": 3,
    "llama_model_quantize": 0,
    "llama_set_embeddings_layer_inp": 0,
}


class Walk:
    def __init__(self, world, seed):
        self.world, self.lib, self.random = world, world.lib, random.Random(seed)
        self.pool = collections.defaultdict(list)  # by type; freed objects stay in it
        self.results, self.log = [], collections.deque(maxlen=12)

    def step(self, function, say):
        parameters = parameters_of(function).items()
        arguments = [self.argument(function.name, name, ctype) for name, ctype in parameters]
        shown = (repr(it) if isinstance(it, int | float) else "_" for it in arguments)
        self.log.append(f"{function.name}({', '.join(shown)})")
        say(" ".join(self.log))
        result = getattr(self.lib, function.name)(*arguments)
        returned = function.signature.result
        if function.name == "llama_batch_get_one":  # Its fields are bare pointers.
            return
        if (kind := struct_name(target_of(returned) or returned)) and result:
            self.pool[kind].append(result)
        elif hasattr(result, "__plain__"):
            self.results.append(result)
        if self.results:
            with contextlib.suppress(*REFUSALS):
                old = self.random.choice(self.results[-4:])
                old[0] = old[len(old) - 1]

    def argument(self, function, name, ctype):
        choose, chance = self.random.choice, self.random.random()
        kind = struct_name(target_of(ctype) or ctype)
        if kind == "llama_batch":
            return self.batch()
        if kind and target_of(ctype) and hasattr(self.world, f"_{kind}"):
            if not self.pool[kind] or chance < 0.04:
                self.world.objects = {k: it[-1] for k, it in self.pool.items() if it and k != kind}
                if chance < 0.02:  # What it is made from may have been freed.
                    self.world.objects = {}
                self.pool[kind].append(self.world.get(kind))
            return choose(self.pool[kind][-1:] if chance > 0.4 else self.pool[kind][-4:])
        if kind == "llama_context_params":
            return self.settings()
        if name == "flags":  # llama.cpp trusts a state to have been saved with the same flags.
            return 0
        if integer_range(ctype) and chance < 0.5:
            return choose(boundaries(ctype)) if chance < 0.1 else self.random.randint(-1, 6)
        if python_type(ctype) == "bool":
            return chance < 0.5
        if python_type(ctype) == "float" and chance < 0.2:
            return choose(FLOATS)
        if name in ("src", "dst") and not kind:  # so that a saved state is also loaded
            return self.pool.setdefault("state", [bytearray(2**16)])[0]
        return 2**16 if name == "size" else self.world.argument(function, name, ctype)

    def settings(self):
        params, choose = self.world.struct("llama_context_params"), self.random.choice
        for field in ("embeddings", "kv_unified", "swa_full"):
            setattr(params, field, self.random.random() < 0.3)
        params.n_seq_max, params.n_ubatch = choose([1, 2, 4]), choose([1, 4, 32])
        params.pooling_type, params.attention_type = (
            choose([-1, -1, 0, 1, 2, 3]),
            choose([-1, -1, 1]),
        )
        return params

    def batch(self):
        rng, lib = self.random, self.lib
        count = rng.choice([1, 1, 1, 2, 3, 8, 20, 33])
        if rng.random() < 0.5:
            tokens = [rng.randrange(288) for _ in range(count)]
            return lib.llama_batch_get_one(self.world.binding.tokens(*tokens), count)
        if not self.pool["llama_batch"] or rng.random() < 0.3:
            self.pool["llama_batch"].append(lib.llama_batch_init(32, 0, 2))
        batch, first = rng.choice(self.pool["llama_batch"][-2:]), rng.choice([0, 0, 4, 5, 600])
        sequence = rng.choice([0, 1, 1, 2])
        for at in range(count - (rng.random() < 0.1)):
            batch.token[at], batch.pos[at] = rng.randrange(290), first + at
            batch.n_seq_id[at], batch.logits[at] = rng.choice([1] * 20 + [0, 2]), rng.random() < 0.5
            batch.seq_id[at][0] = sequence
        batch.n_tokens = count
        return batch


def walk(world, functions, seed, n_steps, counts, say):
    walker = Walk(world, seed)
    weights = [
        next((n for pattern, n in WEIGHTS.items() if fnmatch.fnmatch(each.name, pattern)), 1)
        for each in functions
    ]
    for function in walker.random.choices(functions, weights, k=n_steps):
        with contextlib.suppress(NoValue, *REFUSALS):
            walker.step(function, say)
            counts[0] += 1


def main(backend, folder, first_seed, n_walks, n_steps):
    binding, headers, functions = start(backend, folder)
    functions = [each for each in functions if each.location.file == "llama.h"]
    counts, failures = memoryview(mmap.mmap(-1, 4)).cast("i"), {}
    for seed in range(int(first_seed), int(first_seed) + int(n_walks)):
        kind = KINDS[seed % len(KINDS)]
        world = World(binding, headers, folder, kind)
        work = functools.partial(walk, world, functions, seed, int(n_steps), counts)
        if failure := in_child(work, seconds=20):
            failures[f"{seed} ({kind})"] = [failure]
    print(json.dumps({"failures": failures, "calls": counts[0]}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
