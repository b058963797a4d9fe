"""`pyllama bindgen`. The generator is imported late, so that other commands start sooner."""

import json
import os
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


class _Bindgen(Group):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Read `--header a b` as `--header a --header b`, since click's options take one value."""
        spelled: list[str] = []
        option = ""
        for word in map(str, args):
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in ("--header", "--library") and spelled[-1] != option:
                spelled.append(option)
            spelled.append(word)
        return super().parse_args(context, spelled)


def _default_prefix() -> Path:
    if named := os.environ.get("LLAMA_CPP_PREFIX"):
        return Path(named).expanduser()
    try:
        from pyllama.raw import build
    except ImportError as error:
        raise click.ClickException(
            f"Name what to bind, with --header and --library, --prefix or LLAMA_CPP_PREFIX. {error}"
        ) from None
    return build.prefix


@click.group(cls=_Bindgen, invoke_without_command=True)
@click.option(
    "--prefix",
    type=_PREFIX,
    help="A llama.cpp: installed, a CMake build folder, or a release with -I SOURCE.  "
    "[default: LLAMA_CPP_PREFIX, or the one that pyllama uses]",
)
@click.option(
    "--header",
    "headers",
    multiple=True,
    metavar="FILE...",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The headers of any C library, in place of --prefix.",
)
@click.option(
    "--library",
    "libraries",
    multiple=True,
    metavar="FILE...",
    help="Its shared libraries: paths, or names such as z and libz.so.1.",
)
@click.option(
    "-I",
    "include_dirs",
    multiple=True,
    metavar="DIR",
    type=_PREFIX,
    help="A folder of included headers. May be repeated.",
)
@click.option(
    "-D", "defines", multiple=True, metavar="NAME[=VALUE]", help="A macro. May be repeated."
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
    help="Check a ctypes module's handles, buffers and ranges. It then needs pyllama.",
)
@click.option(
    "--rules",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For --checked, a file that says what the signatures cannot.  [default: llama.cpp's own]",
)
@_output
@click.pass_context
def bindgen(
    context: click.Context,
    prefix: Path | None,
    headers: tuple[Path, ...],
    libraries: tuple[str, ...],
    include_dirs: tuple[Path, ...],
    defines: tuple[str, ...],
    backend: Literal["ctypes", "cffi", "pyi"],
    checked: bool,
    rules: Path | None,
    output: TextIO,
) -> None:
    """Generate a binding from the headers of llama.cpp, or of any C library.

    Whatever cannot be bound is listed on standard error, with its file and line.
    """
    if context.invoked_subcommand:
        for option in context.command.params:
            if context.get_parameter_source(option.name or "") is not ParameterSource.DEFAULT:
                name = max(option.opts, key=len)
                raise click.UsageError(f"{name} would be ignored before diff; see diff --help")
        return
    if checked and backend != "ctypes":
        raise click.UsageError("--checked needs --backend ctypes; for CFFI, import pyllama.checked")
    if rules and not checked:
        raise click.UsageError("--rules needs --checked")
    if prefix and (headers or libraries):
        raise click.UsageError("give either --prefix, or --header and --library")
    if bool(headers) != bool(libraries):
        raise click.UsageError("--header and --library go together; give both")
    from pyllama.bindgen import Library, Prefix, generate

    source = (
        Library(headers, libraries, include_dirs, defines)
        if headers
        else Prefix(prefix or _default_prefix(), include_dirs, defines)
    )
    generated = generate(source, backend, checked=checked, rules=rules)
    output.write(generated.text)
    _report(generated.omissions)
    _report(generated.unchecked, "not checked")


@bindgen.command()
@click.argument("old", type=click.Path(exists=True, path_type=Path))
@click.argument("new", type=click.Path(exists=True, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Write JSON.")
@click.option("--check", is_flag=True, help="Exit with status 1 if a change breaks the ABI.")
@_output
def diff(old: Path, new: Path, as_json: bool, check: bool, output: TextIO) -> None:
    """List what changed between two versions of llama.cpp, or of any header.

    Each is a prefix, a build folder, a source folder, or a header's file.
    """
    from pyllama import bindgen as generator
    from pyllama.bindgen import backends

    before, after = (
        generator.read_headers(generator.Library([path]) if path.is_file() else path)
        for path in (old, new)
    )
    changes = generator.diff(before, after)
    omissions = {each.name: each for each in before.omissions + after.omissions}.values()
    breaking = sum(change.breaks_abi for change in changes)
    # Of what the checked API cannot cover, report only what is new.
    known = {(each.name, each.reason) for each in backends.unchecked(before)}
    unchecked = [
        each for each in backends.unchecked(after) if (each.name, each.reason) not in known
    ]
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
