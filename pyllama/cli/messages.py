"""What the commands say on standard error."""

import click

from pyllama.errors import ContextFullError

CUT_OFF_BY_CONTEXT = "Cut off: the context is full. If you gave --context-size, raise it."


def note(message: str) -> None:
    click.secho(message, err=True, dim=True)


def show_warning(message: Warning | str, *source: object, **more: object) -> None:
    """Stands in for `warnings.showwarning`, whose line of source means nothing to the user."""
    click.echo(f"Warning: {message}", err=True)


def explain(error: BaseException, **more_advice: str) -> str:
    """An error's message, in the terms of the command line.

    `more_advice` says how to set other arguments that a `ContextFullError` may name.
    """
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller model or --context-size"
    if isinstance(error, ContextFullError):
        return error.explain({"n_ctx": "raise --context-size", **more_advice})
    return str(error)
