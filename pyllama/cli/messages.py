"""What the commands say on standard error."""

import click

from pyllama.errors import ContextFullError, NativeError


def note(message: str) -> None:
    click.secho(message, err=True, dim=True)


def explain(error: BaseException) -> str:
    """An error's message, in the terms of the command line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller model or --context-size"
    if isinstance(error, ContextFullError | NativeError):
        return str(error).replace("raise n_ctx", "raise --context-size")
    return str(error)
