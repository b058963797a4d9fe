"""`pyllama bindgen`. The generator is imported late, so that other commands start sooner."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Literal, TextIO

import click

from pyllama.errors import Error

_PREFIX = click.Path(exists=True, file_okay=False, path_type=Path)
_output = click.option(
    "-o",
    "--output",
    type=click.File("w", encoding="utf-8", lazy=True),
    default="-",
    help="The file to write.  [default: standard output]",
)


@contextmanager
def _as_messages() -> Iterator[None]:
    try:
        yield
    except (Error, ImportError) as error:
        raise click.ClickException(str(error)) from error


def _report(omissions: Iterable[object]) -> None:
    for omission in omissions:
        click.echo(f"not bound: {omission}", err=True)


@click.group(invoke_without_command=True)
@click.option(
    "--prefix",
    type=_PREFIX,
    help="A folder with llama.cpp's include/ and lib/.  [default: the one that pyllama uses]",
)
@click.option(
    "--backend",
    type=click.Choice(["ctypes", "cffi", "pyi"]),
    default="ctypes",
    show_default=True,
    help="A module that needs only the standard library, a cdef, or type stubs for CFFI's lib.",
)
@_output
@click.pass_context
def bindgen(
    context: click.Context,
    prefix: Path | None,
    backend: Literal["ctypes", "cffi", "pyi"],
    output: TextIO,
) -> None:
    """Generate a binding from llama.cpp's headers.

    Whatever cannot be bound is listed on standard error, with its file and line.
    """
    if context.invoked_subcommand:
        return
    from pyllama.bindgen import generate

    with _as_messages():
        if prefix is None:
            from pyllama.raw import build

            prefix = build.prefix
        generated = generate(prefix, backend)
    output.write(generated.text)
    _report(generated.omissions)


@bindgen.command()
@click.argument("old", type=_PREFIX)
@click.argument("new", type=_PREFIX)
@click.option("--json", "as_json", is_flag=True, help="Write JSON.")
@click.option("--check", is_flag=True, help="Exit with status 1 if a change breaks the ABI.")
@_output
def diff(old: Path, new: Path, as_json: bool, check: bool, output: TextIO) -> None:
    """List what changed between the headers of two prefixes."""
    from pyllama import bindgen as generator

    with _as_messages():
        before, after = generator.read_headers(old), generator.read_headers(new)
    changes = generator.diff(before, after)
    omissions = {each.name: each for each in before.omissions + after.omissions}.values()
    breaking = sum(change.breaks_abi for change in changes)
    _report(omissions)
    if as_json:
        document = {
            "breaks_abi": breaking > 0,
            "changes": [asdict(change) for change in changes],
            "not_compared": [asdict(omission) for omission in omissions],
        }
        lines = [json.dumps(document, indent=2)]
    else:
        lines = [*map(str, changes), f"Changes: {len(changes)}. Breaking the ABI: {breaking}."]
    click.echo("\n".join(lines), file=output)
    if check and breaking:
        raise SystemExit(1)
