"""`pyllama info`."""

from collections.abc import Mapping
from importlib import metadata

import click

from pyllama.cli.command import Command
from pyllama.cli.options import model_name
from pyllama.hub.source import locate_model

_LONGEST_VALUE = 100


@click.command(cls=Command)
@model_name(default=None)
def info(model: str | None, filename: str | None, revision: str | None) -> None:
    """Show llama.cpp's version, CPU features and devices, and a model's metadata."""
    if model is None and (filename, revision) != (None, None):
        option = "--revision" if filename is None else "--filename"
        raise click.UsageError(f"{option} needs --model, to name its repository")
    from pyllama import Model, system_info

    path = None if model is None else locate_model(model, filename, revision)
    system = system_info()
    rows: dict[str, object] = {
        "pyllama": metadata.version("pyllama-ffi"),
        "llama.cpp": system.llama_cpp_version,
        "Threads": system.default_threads,
    }
    for backend, features in system.features.items():
        names = (name if value == "1" else f"{name}={value}" for name, value in features.items())
        rows[f"{backend} features"] = " ".join(names) or "none"
    for device in system.devices:
        rows[f"Device {device.name}"] = f"{device.description}, {_mebibytes(device.memory)}"
    _print_table(rows)
    if path is None:
        return

    # The file is mapped and not read into memory, so that a model of any size can be described.
    with Model(path, n_gpu_layers=0, use_mmap=True, use_extra_bufts=False) as loaded:
        summary = {
            "Model": path,
            "Kind": loaded.description,
            "Parameters": f"{loaded.n_params:,}",
            "Weights": _mebibytes(loaded.size),
            "Trained context": f"{loaded.n_ctx_train:,} tokens",
            "Vocabulary": f"{loaded.n_vocab:,} tokens",
        }
        entries = sorted(loaded.metadata.items())
    click.echo()
    _print_table(summary)
    click.echo()
    _print_table({key: _shortened(value) for key, value in entries})


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _shortened(value: str) -> str:
    if len(value) <= _LONGEST_VALUE:
        return value
    return f"{value[:_LONGEST_VALUE]}... ({len(value):,} characters)"


def _print_table(rows: Mapping[str, object]) -> None:
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        line = f"{name:{width}}  {value}"
        # Escape control characters, or a file's metadata could send commands to the terminal.
        click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line))
