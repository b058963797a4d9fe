"""`pyllama bindgen`. The generator is imported late, so that other commands start sooner."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Literal, TextIO

import click
from click.core import ParameterSource

from pyllama.cli.command import Group

_PREFIX = click.Path(exists=True, file_okay=False, path_type=Path)
_output = click.option(
    "-o",
    "--output",
    type=click.File("w", encoding="utf-8", lazy=True),
    default="-",
    help="The file to write.  [default: standard output]",
)


def _report(omissions: Iterable[object], title: str = "not bound") -> None:
    for omission in omissions:
        click.echo(f"{title}: {omission}", err=True)


@click.group(cls=Group, invoke_without_command=True)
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
@click.option(
    "--checked",
    is_flag=True,
    help="Put a ctypes module's handles under the ownership rules. It then needs pyllama.",
)
@_output
@click.pass_context
def bindgen(
    context: click.Context,
    prefix: Path | None,
    backend: Literal["ctypes", "cffi", "pyi"],
    checked: bool,
    output: TextIO,
) -> None:
    """Generate a binding from llama.cpp's headers.

    Whatever cannot be bound is listed on standard error, with its file and line.
    """
    if context.invoked_subcommand:
        for name in context.params:
            if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
                raise click.UsageError(f"--{name} would be ignored before diff; see diff --help")
        return
    if checked and backend != "ctypes":
        raise click.UsageError("--checked needs --backend ctypes; for CFFI, import pyllama.checked")
    from pyllama.bindgen import generate

    if prefix is None:
        from pyllama.raw import build

        prefix = build.prefix
    generated = generate(prefix, backend, checked=checked)
    output.write(generated.text)
    _report(generated.omissions)
    _report(generated.unchecked, "not checked")


@bindgen.command()
@click.argument("old", type=_PREFIX)
@click.argument("new", type=_PREFIX)
@click.option("--json", "as_json", is_flag=True, help="Write JSON.")
@click.option("--check", is_flag=True, help="Exit with status 1 if a change breaks the ABI.")
@_output
def diff(old: Path, new: Path, as_json: bool, check: bool, output: TextIO) -> None:
    """List what changed between the headers of two prefixes."""
    from pyllama import bindgen as generator
    from pyllama.bindgen.emit_checks import unchecked_types

    before, after = generator.read_headers(old), generator.read_headers(new)
    changes = generator.diff(before, after)
    omissions = {each.name: each for each in before.omissions + after.omissions}.values()
    breaking = sum(change.breaks_abi for change in changes)
    # Of the types that the checked API cannot cover, report only those that are new.
    old_names = {each.name for each in unchecked_types(before)}
    unchecked = [each for each in unchecked_types(after) if each.name not in old_names]
    _report(omissions)
    _report(unchecked, "not checked")
    if as_json:
        document = {
            "breaks_abi": breaking > 0,
            "changes": [asdict(change) for change in changes],
            "not_compared": [asdict(omission) for omission in omissions],
            "not_checked": [asdict(omission) for omission in unchecked],
        }
        lines = [json.dumps(document, indent=2)]
    else:
        lines = [*map(str, changes), f"Changes: {len(changes)}. Breaking the ABI: {breaking}."]
    click.echo("\n".join(lines), file=output)
    if check and breaking:
        raise SystemExit(1)
