"""Many requests at once: throughput, fairness and memory."""

import shlex
from collections.abc import Iterator

from benchmarks import conversations
from benchmarks import workloads as work
from benchmarks.trial import EMBEDDER, SMOLLM3, SMOLVLM, Comparison, Setup, Trial, command


def _users(setup: Setup) -> Iterator[Trial]:
    # Settings that are left out: both rivals lose 10% or more without flash attention, and about
    # 10% with a unified cache unless the prompts are short. Other batch sizes, from 256 to 8,192
    # tokens, gain nothing beyond the noise. The server's RAM cache is off (-cram 0), because it can
    # only cost time where no prefix is shared.
    users, length, count = 16, setup.scaled(768), setup.scaled(64)
    sizes = {"users": users, "length": length, "count": count}
    slots = f"-np {users} -c {work.cells(users, length + count)} -fa on -cram 0"
    title = f"{users} users, {length:,} + {count} tokens"
    yield Trial(
        "users-medium",
        {
            "Engine": setup.ours("users", **sizes),
            "plain C": setup.floor(users, length, count, "split flash 512"),
            "llama-server": setup.server("server", "users", f"{slots} -no-kvu", **sizes),
        },
        [
            Comparison(title, "Engine", "plain C", 0.95),
            Comparison(title, "Engine", "llama-server", 1),
        ],
        rounds=6,
    )

    users, length = 32, setup.scaled(32)
    sizes = {"users": users, "length": length, "count": count}
    cells = f"-c {work.cells(users, length + count)}"
    slots = f"{cells} -np {users} -fa on -cram 0"
    title = f"{users} users, {length:,} + {count} tokens"
    yield Trial(
        "users-short",
        {
            "Engine": setup.ours("users", **sizes),
            "plain C": setup.floor(users, length, count, "split flash 512", "unified flash 512"),
        },
        [Comparison(title, "Engine", "plain C", 0.95)],
        rounds=3,
    )
    yield Trial(
        "http-short",
        {
            "pyllama serve": setup.serve("over_http", "users", cells, **sizes),
            "the engine in process": setup.ours("users", **sizes),
            "llama-server": setup.server(
                "over_http", "users", f"{slots} -no-kvu", f"{slots} -kvu", **sizes
            ),
        },
        [
            Comparison(f"Over HTTP: {title}", "pyllama serve", "the engine in process", 0.95),
            Comparison(f"Over HTTP: {title}", "pyllama serve", "llama-server", None),
        ],
        rounds=5,
    )


def _crowd(setup: Setup) -> Iterator[Trial]:
    sizes = {"users": setup.scaled(300), "length": 8, "count": 8}
    title, who = f"Memory after five waves of {sizes['users']} clients", "the first wave"
    yield Trial(
        "http-crowd",
        {who: setup.serve("over_http", "crowd", f"-c {work.N_CTX}", **sizes)},
        [Comparison(title, who, who, 0.95, "bytes", "bytes_after_first")],
    )


def _fairness(setup: Setup) -> Iterator[Trial]:
    large, vision, embedder = map(setup.converted, (SMOLLM3, SMOLVLM, EMBEDDER))
    mmproj = "--mmproj " + shlex.quote(setup.converted(f"mmproj-{SMOLVLM}") or "")
    as_embedder = "--embedder " + shlex.quote(embedder or "")
    # llama-server refuses more choices than it has slots, so it gets enough, and one to spare.
    # Smaller batches make it answer sooner, so it is tried with those too.
    batches = ["-c 8192", "-c 8192 -b 64 -ub 64"]
    for case, load, count, model, ours, theirs in (
        ("choices", "{:,} endless choices", 128, setup.model, "", ["-np 129 -kvu"]),
        ("prompt", "a prompt of {:,} words, on SmolLM3", 1500, large, "", batches),
        ("photos", "{} clients that left a photo", 6, vision, mmproj, [f"-np 17 -kvu {mmproj}"]),
        ("texts", "{:,} texts to embed", 2048, embedder, as_embedder, ["--embeddings"]),
    ):
        arguments = {"model": model, "count": setup.scaled(count)}
        title = "A small request beside " + load.format(arguments["count"])
        comparisons = [Comparison(title, "pyllama serve", "llama-server", None)]
        if case == "prompt":  # the others are answered in less time than this one is delayed
            comparisons.append(Comparison(f"{title}: its delay", "pyllama serve", None, 2, "delay"))
        yield Trial(
            f"fair-{case}",
            {
                "pyllama serve": setup.serve("fairness", case, ours, **arguments),
                "llama-server": setup.server("fairness", case, *theirs, **arguments),
            },
            comparisons,
            rounds=2,
        )


def _chats(setup: Setup) -> Iterator[Trial]:
    count = setup.scaled(conversations.CHATS)
    # Each slot decodes the system prompt anew, so more slots cost time as well as save it. The
    # RAM cache, which is on by default, keeps the chats that have no slot.
    # Settings that are left out: a unified cache loses about 20%, and 4 slots are slower than 8.
    settings = [
        f"-np {slots} -c {slots * conversations.LONGEST_CHAT} -no-kvu -fa on" for slots in (8, 16)
    ]
    yield Trial(
        "chats",
        {
            "Engine": setup.ours("chats", count=count),
            "llama-server": setup.server("server", "chats", *settings, count=count),
        },
        [
            Comparison(f"{count} chats: {title}", "Engine", "llama-server", target, figure)
            for title, figure, target in (
                ("throughput", "tokens_per_second", 1.3),
                ("first token, 99th percentile", "first_token_p99", 1),
                ("gap between tokens, 99th percentile", "gap_p99", 1),
            )
        ],
    )


def _other_models(setup: Setup) -> Iterator[Trial]:
    texts = {"count": setup.scaled(128)}
    pictures = {"count": setup.scaled(3), "mmproj": setup.converted(f"mmproj-{SMOLVLM}")}
    encoders = [
        f"-np {slots} -c {slots * 512} -ub {batch} -b {batch}"
        for slots, batch in ((1, 512), (8, 512), (32, 2048))
    ]
    for case, title, name, arguments, settings in (
        ("embed", "Embedding {} texts", EMBEDDER, texts, encoders),
        ("rank", "Ranking {} documents", "ms-marco-minilm-l6-v2-f16", texts, encoders),
        ("pictures", "{} users with a picture each", SMOLVLM, pictures, ["-np 4 -c 4096"]),
    ):
        model, title = setup.converted(name), title.format(arguments["count"])
        comparisons = [Comparison(title, "pyllama", "llama-server", 1)]
        if case == "pictures":
            wait = f"{title}: mean wait for the answer"
            comparisons.append(Comparison(wait, "pyllama", "llama-server", None, "mean_wait"))
        yield Trial(
            case,
            {
                "pyllama": setup.ours(case, model=model, **arguments),
                "llama-server": setup.server("server", case, *settings, model=model, **arguments),
            },
            comparisons,
            rounds=3,
        )


def _embedder(setup: Setup) -> Iterator[Trial]:
    sizes = {"model": setup.converted(EMBEDDER), "count": 1 + setup.scaled(512)}
    for callers, who, target in ((16, "16 threads embed", 1), (1, "One thread embeds", 0.9)):
        title = f"{who} {setup.scaled(512)} short texts, one a call"
        yield Trial(
            f"shared-embedder-{callers}",
            {
                name: setup.ours("embed_threads", callers=callers, locked=locked, **sizes)
                for name, locked in (("Embedder", False), ("a Mutex(Context)", True))
            },
            [Comparison(title, "Embedder", "a Mutex(Context)", target)],
            rounds=7,
        )


def _one_llama(setup: Setup) -> Iterator[Trial]:
    ours, rival = "pyllama.llama_cpp", "llama-cpp-python"
    # A setting that is left out: with its own prompt lookup, the rival loses about 40%.
    langchain = ", with repeat_penalty=1.1"  # LangChain's default
    for name, title, callers, penalty, target, rounds in (
        ("8", "Eight threads on one Llama", 8, 1, 2, 5),
        ("8-penalty", f"Eight threads{langchain}", 8, 1.1, 2, 5),
        ("1", "One thread on one Llama", 1, 1, 1, 11),
        ("1-penalty", f"One thread{langchain}", 1, 1.1, 1, 11),
    ):
        sizes = {"callers": callers, "requests": max(2 * callers, 4), "count": setup.scaled(64)}
        sizes |= {"repeat_penalty": penalty}
        peer = {"python": setup.peer_python, "package": "llama_cpp", **sizes}
        peer |= {"model": setup.model, "threads": setup.threads}
        contenders = {
            ours: setup.ours("completions", "one_llama", package=ours, **sizes),
            rival: {
                f"flash_attn={on}": command("one_llama", "completions", flash_attn=on, **peer)
                for on in (False, True)
                if setup.peer_python
            },
        }
        comparisons = [Comparison(title, ours, rival, target, "tokens_per_second")]
        if name == "1":  # the rival maps the model's file by default, and we read it
            mapped = "with use_mmap=True"
            contenders[mapped] = setup.ours(
                "completions", "one_llama", package=ours, use_mmap=True, **sizes
            )
            comparisons += [
                Comparison(f"One thread, {mapped}", mapped, rival, 1, "tokens_per_second")
            ]
        yield Trial(f"llama-threads-{name}", contenders, comparisons, rounds)


GROUPS = (_users, _crowd, _fairness, _chats, _other_models, _embedder, _one_llama)
