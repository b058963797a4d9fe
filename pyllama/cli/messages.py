"""What the commands say on standard error."""

import click

from pyllama.errors import ContextFullError, NativeError


def note(message: str) -> None:
    click.secho(message, err=True, dim=True)


def show_warning(message: Warning | str, *source: object, **more: object) -> None:
    """Stands in for `warnings.showwarning`, whose line of source means nothing to the user."""
    click.echo(f"Warning: {message}", err=True)


def explain(error: BaseException) -> str:
    """An error's message, in the terms of the command line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller model or --context-size"
    if isinstance(error, ContextFullError | NativeError):
        text = str(error).replace("raise n_ctx", "raise --context-size")
        return text.replace("pass drop_oldest=True", 'add "drop_oldest": true')
    return str(error)
