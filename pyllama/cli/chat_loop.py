"""The turns of `pyllama chat`, at a terminal or from a pipe."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from pyllama import Error
from pyllama.chat import Delta
from pyllama.cli.chat_file import read_chat, shown_text, write_chat
from pyllama.cli.conversation import Conversation
from pyllama.cli.messages import CUT_OFF_BY_CONTEXT, explain, note
from pyllama.cli.text import checked, open_text


@dataclass
class ChatLoop:
    conversation: Conversation
    file: Path | None
    """Where the chat is saved after each turn, if anywhere."""

    def run(self) -> bool:
        """Chat until the input ends. Return False if a piped message failed.

        At a terminal, the user has seen each error and carried on, so the result is always True.
        """
        source, messages_at_start = open_text("-"), self.conversation.messages
        try:
            if source.isatty():
                self._run_at_terminal()
                return True
            failures = sum(not self._turn(line.removesuffix("\n")) for line in source)
            return not failures
        finally:
            self.conversation.stop_reading()
            # Each turn makes a new list of messages, so the same list means that nothing was added.
            if self.file and self.conversation.messages is not messages_at_start:
                write_chat(self.file, self.conversation.saved(with_state=True))

    def _run_at_terminal(self) -> None:
        note("Ctrl-C stops an answer, /save FILE saves the chat, and /exit or Ctrl-D ends it.")
        if len(messages := self.conversation.messages) > 1:
            note(f"Resumed after {len(messages)} messages. The last were:")
            note(f"> {shown_text(messages[-2])}\n{shown_text(messages[-1])}")
        for line in _typed_lines():
            word, _, rest = line.strip().partition(" ")
            if (word, rest) == ("/exit", ""):
                return
            try:
                if word == "/save":
                    self._save_as(rest.strip())
                elif self._turn(line):
                    self.conversation.read_ahead()
            except KeyboardInterrupt:
                note("Stopped.")

    def _turn(self, line: str) -> bool:
        """Answer one message and save the chat. If either fails, show why and return False."""
        try:
            text = checked(line, "the message")
            if not text.strip():
                return True
            self._answer(text)
        except (Error, ValueError) as error:
            _show_error(error)
            return False
        try:
            if self.file:  # the state can take gigabytes, so `run` saves it only at the end
                write_chat(self.file, self.conversation.saved(with_state=False))
        except OSError as error:
            _show_error(error)
            return False
        return True

    def _answer(self, text: str) -> None:
        printer, result = _AnswerPrinter(), None
        first_before = self.conversation.first_in_context
        try:
            result = self.conversation.ask(text, printer.show)
        finally:
            printer.end(answered=result is not None)
            if self.conversation.first_in_context > first_before:
                note("The context is full, so the model no longer sees the oldest messages.")
        if result.finish_reason == "context_full":
            note(CUT_OFF_BY_CONTEXT)

    def _save_as(self, name: str) -> None:
        try:
            path = Path(name).expanduser() if name else self.file
            if path is None:
                raise ValueError("name a file: /save FILE")
            is_current_file = self.file is not None and path.resolve() == self.file.resolve()
            if not is_current_file and read_chat(path).messages:
                raise ValueError(f"{path} holds another chat; name a new file")
            write_chat(path, self.conversation.saved(with_state=True))
        except (Error, OSError, ValueError, RuntimeError) as error:
            _show_error(error)
        else:
            self.file = path
            note(f"Saved, and kept up to date. Resume with --save {path}")


class _AnswerPrinter:
    """Content goes to standard output, and reasoning, dimmed, to standard error."""

    def __init__(self) -> None:
        self._in_reasoning = self._began = False

    def show(self, delta: Delta) -> None:
        self._began = True
        if delta.reasoning:
            click.secho(delta.reasoning, err=True, dim=True, nl=False)
            self._in_reasoning = True
        if delta.content:
            self._end_reasoning()
            print(delta.content, end="", flush=True)

    def end(self, answered: bool) -> None:
        """Print a newline after any answer, even an empty one, but not for a refused message."""
        self._end_reasoning()
        if answered or self._began:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            click.echo("\n", err=True)
            self._in_reasoning = False


def _show_error(error: Exception) -> None:
    click.ClickException(explain(error)).show()


def _typed_lines() -> Iterator[str]:
    """The lines that the user types, until Ctrl-D, or until Ctrl-C twice in a row."""
    with contextlib.suppress(ImportError):  # Python can be built without readline
        import readline  # importing it gives `input` line editing and a history

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    warned = False
    while True:
        try:
            if sys.stdout.isatty():
                line = input("> ")
            else:  # the output is redirected, and should not contain the prompt
                click.echo("> ", nl=False, err=True)
                line = input()
        except EOFError:
            click.echo(err=True)
            return
        except KeyboardInterrupt:
            click.echo(err=True)
            if warned:
                raise
            # A first Ctrl-C may have been meant to stop an answer that had just ended.
            note("Press Ctrl-C again to end the chat.")
            warned = True
        else:
            warned = False
            yield line
