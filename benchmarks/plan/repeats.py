"""Work that repeats earlier work, over HTTP, with both servers on their defaults."""

from collections.abc import Iterator

from benchmarks.reuse import FOLDER
from benchmarks.trial import SMOLLM3, Comparison, Setup, Trial

_OURS, _THEIRS = "pyllama serve", "llama-server"
_STORE = f"--store {FOLDER}"


def _on_defaults(setup: Setup) -> Iterator[Trial]:
    def trial(
        case: str, title: str, target: float, rounds: int, ours: str = "", **arguments: object
    ) -> Trial:
        contenders = {
            _OURS: setup.serve("reuse", case, ours, **arguments),
            _THEIRS: setup.server("reuse", case, **arguments),
        }
        comparisons = [Comparison(title, _OURS, _THEIRS, target)]
        return Trial(f"reuse-{case}", contenders, comparisons, rounds)

    title = "12 chats that return after they have left the context"
    yield trial("returning", title, 1, 2, chats=12, length=setup.scaled(1000))

    length = setup.scaled(1800)
    title = f"A known system prompt of {length:,} tokens, after a restart"
    yield trial("restart", title, 10, 3, _STORE, length=length)

    title, count = "An answer that mostly repeats its prompt", setup.scaled(200)
    edit, drafting = trial("edit", title, 1.6, 5, count=count), f"{_THEIRS} --spec-default"
    edit.contenders[drafting] = setup.server("reuse", "edit", "--spec-default", count=count)
    edit.comparisons.append(Comparison(title, _OURS, drafting, 0.95))
    yield edit

    yield trial("fresh", "An answer that repeats nothing", 1, 15, count=setup.scaled(128))

    title = "The first token after a pause, on SmolLM3 with reasoning"
    sizes = {"thinking": 32, "count": setup.scaled(300), "seconds": setup.scaled(15)}
    yield trial("pause", title, 3, 2, model=setup.converted(SMOLLM3), **sizes)


def _agent(setup: Setup) -> Iterator[Trial]:
    # One slot has the whole context, and the RAM cache, which is on by default, keeps the history
    # while the title is written. --cache-reuse has nothing to do, since no text ever moves.
    # --spec-type ngram-simple is within 2% of --spec-default.
    best = "-np 1 --spec-default"
    sizes = {"length": setup.scaled(7000)}
    # No setting keeps llama-server's cache across a restart. A script can, through /slots, so
    # that is a rival of its own.
    tuned, by_hand = f"{_THEIRS} at its best", f"{_THEIRS} with its slots saved"
    saving = f"{best} --slot-save-path {FOLDER}"
    title = "An agent's whole run, with a restart"
    yield Trial(
        "reuse-agent",
        {
            _OURS: setup.serve("reuse", "agent", _STORE, **sizes),
            tuned: setup.server("reuse", "agent", best, **sizes),
            by_hand: setup.server("reuse", "agent", saving, by_hand=True, **sizes),
        },
        [Comparison(title, _OURS, tuned, 1.5), Comparison(title, _OURS, by_hand, None)],
        rounds=3,
    )


GROUPS = (_on_defaults, _agent)
