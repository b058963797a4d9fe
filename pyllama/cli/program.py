"""The group of all commands, which turns their errors into messages and exit statuses."""

import io
import os
import signal
import sys
import warnings
from typing import Any

import click

from pyllama.cli.batch import batch
from pyllama.cli.bindgen import bindgen
from pyllama.cli.chat import chat
from pyllama.cli.command import Group
from pyllama.cli.info import info
from pyllama.cli.messages import explain, show_warning
from pyllama.cli.run import run
from pyllama.cli.serve import serve
from pyllama.cli.stress import stress
from pyllama.errors import Error


class _Program(Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            sys.exit(128 + signal.SIGPIPE)
        except (Error, OSError, ValueError, ImportError, MemoryError) as error:
            raise click.ClickException(explain(error)) from error


@click.group(
    cls=_Program,
    commands=[run, chat, batch, serve, info, stress, bindgen],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="pyllama-ffi")
def program() -> None:
    """Run language models with llama.cpp."""


def run_program() -> None:
    warnings.showwarning = show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        if sys.stdout is None:
            sys.exit("Error: standard output is closed")
        program(prog_name="pyllama")
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Send standard output to the null device if it cannot be flushed, as on a full disk.

    Otherwise Python would flush it again at exit, and report the failure a second time.
    """
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
