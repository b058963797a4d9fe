"""`pyllama batch`."""

import sys
from typing import Any

import click

from pyllama.cli import options as shared
from pyllama.cli.command import Command
from pyllama.cli.text import open_text


@click.command(cls=Command)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["text", "jsonl"]),
    help="[default: jsonl if the name ends in .jsonl, .ndjson or .json, or it starts with { or [{]",
)
@shared.template_variables
@shared.generation(shared.DEFAULT_MAX_TOKENS)
def batch(file: str, file_format: str | None, **options: Any) -> None:
    """Complete every line of FILE, many at once, and write the results in order as JSON Lines.

    A line is a prompt, or a JSON object with "prompt" or "messages", an "id" to pass through, and
    settings that replace these options. It may also be a line of an OpenAI batch, and FILE may be
    one JSON array, or - for standard input.
    """
    from pyllama import Engine, Sampler
    from pyllama.cli.batch_file import count_entries, read_entries
    from pyllama.cli.batch_run import MAX_QUEUED, results_in_order
    from pyllama.protocols.exchange import Service
    from pyllama.protocols.json_text import json_line

    shared.check_sampling(options)
    defaults = {name: options[name] for name in ("max_tokens", "stop", "template_variables")}
    if "" in options["stop"]:
        raise click.BadParameter("it cannot be empty", param_hint="--stop")
    on_terminal, failures, total = sys.stderr.isatty(), 0, 0
    with (
        open_text(file) as source,
        shared.load_model(options) as model,
        Engine(model, max_queued=MAX_QUEUED, **shared.context_params(options)) as engine,
    ):
        sampling = shared.sampling(options, model)
        Sampler(model, sampling).close()  # a bad grammar is one error, not one for each line
        length = count_entries(source, file_format) if on_terminal else None
        service = Service(engine, sampling=shared.sampling_fields(options), **defaults)
        records = results_in_order(service, read_entries(source, file_format))
        with click.progressbar(
            records, length, "Prompts", hidden=not on_terminal, show_pos=True, file=sys.stderr
        ) as progress:
            for entry, record in progress:
                if on_terminal:
                    click.echo("\r\033[K", nl=False, err=True)  # the bar is drawn again below
                if entry.error:
                    failures += 1
                    click.echo(f"{source.name}, {entry.place}: {entry.error}", err=True)
                click.echo(json_line(record), nl=False)
                total += 1
    if not total:
        raise click.ClickException(f"{source.name} has no prompts; give one on each line")
    if failures:
        raise click.ClickException(f"{failures} of {total} lines failed")
