"""`pyllama stress`. The harness is imported late, so that other commands start sooner."""

import click

from pyllama.cli.command import Command


@click.command(cls=Command)
@click.option("--seconds", type=float, help="How long to run.  [default: 5, without --operations]")
@click.option("--operations", type=int, help="How many operations to do.")
@click.option("--seed", type=int, help="Repeats each thread's operations.  [default: random]")
@click.option("--threads", type=int, default=8, show_default=True)
def stress(seconds: float | None, operations: int | None, seed: int | None, threads: int) -> None:
    """Use and misuse pyllama from many threads, and check every outcome.

    It runs a tiny model of its own in a child process, and exits non-zero on a crash, a hang, a
    wrong answer or a leak.
    """
    from pyllama import testing

    try:
        report = testing.stress(seconds=seconds, operations=operations, seed=seed, threads=threads)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    except testing.StressFailure as failure:
        raise click.ClickException(str(failure)) from failure
    click.echo(report)
