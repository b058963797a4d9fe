"""New work, which only llama.cpp's kernels and the machine can make faster."""

from collections.abc import Iterator

from benchmarks.trial import SMOLLM2_LARGE, SMOLLM3, Comparison, Setup, Trial, command


def _limits(setup: Setup) -> Iterator[Trial]:
    models = {"the 1.7B in Q8_0": SMOLLM2_LARGE, "SmolLM3 in Q4_K_M": SMOLLM3}
    sizes = {"length": setup.scaled(512), "count": setup.scaled(16)}
    contenders = {
        name: setup.ours("model", "kernels", model=setup.converted(file), **sizes)
        for name, file in models.items()
    }
    machine = {"default": command("kernels", "machine", threads=setup.threads)}
    yield Trial(
        "machine",
        contenders | {"NumPy": machine},
        [
            Comparison(f"{title}: {name}", name, "NumPy", None, figure)
            for title, figure in (("Reading a prompt", "flops"), ("Writing", "bytes_per_second"))
            for name in models
        ],
        rounds=3,
    )


def _quantised_cache(setup: Setup) -> Iterator[Trial]:
    sizes = {"length": setup.scaled(4000), "count": setup.scaled(64)}
    title, ours, plain = "A cache in q8_0", "q8_0", "a cache in f16"
    yield Trial(
        "cache-type",
        {
            ours: setup.ours("model", "kernels", type_k="q8_0", type_v="q8_0", **sizes),
            plain: setup.ours("model", "kernels", **sizes),
        },
        [
            Comparison(f"{title}: a prompt of {sizes['length']:,} tokens", ours, plain, None),
            Comparison(f"{title}: {sizes['count']} tokens after it", ours, plain, None, "writing"),
        ],
        rounds=2,
    )


GROUPS = (_limits, _quantised_cache)
