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
from pyllama.cli.messages import explain, note
from pyllama.cli.text import checked, open_text


@dataclass
class ChatLoop:
    conversation: Conversation
    file: Path | None

    def run(self) -> bool:
        """Whether all went well. At a terminal, an error that was shown is over and done with."""
        source, before = open_text("-"), self.conversation.messages
        try:
            if source.isatty():
                self._converse()
                return True
            failures = sum(not self._turn(line.removesuffix("\n")) for line in source)
            return not failures
        finally:
            if self.file and self.conversation.messages is not before:
                write_chat(self.file, self.conversation.saved(with_state=True))

    def _converse(self) -> None:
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
                else:
                    self._turn(line)
            except KeyboardInterrupt:
                note("Stopped.")

    def _turn(self, line: str) -> bool:
        try:
            text = checked(line, "the message")
            if not text.strip():
                return True
            self._answer(text)
        except (Error, ValueError) as error:
            return _report_error(error)
        try:
            if self.file:  # without the state, which can take gigabytes and is only a cache
                write_chat(self.file, self.conversation.saved(with_state=False))
        except OSError as error:
            return _report_error(error)
        return True

    def _answer(self, text: str) -> None:
        printer, first, result = _AnswerPrinter(), self.conversation.first_in_context, None
        try:
            result = self.conversation.ask(text, printer.show)
        finally:
            printer.end(answered=result is not None)
            if self.conversation.first_in_context > first:
                note("The context is full, so the model no longer sees the oldest messages.")
        if result.finish_reason == "context_full":
            note("Cut off: the context is full. Raise --context-size for longer answers.")

    def _save_as(self, name: str) -> None:
        try:
            path = Path(name).expanduser() if name else self.file
            if path is None:
                raise ValueError("name a file: /save FILE")
            is_ours = self.file is not None and path.resolve() == self.file.resolve()
            if not is_ours and read_chat(path).messages:
                raise ValueError(f"{path} holds another chat; name a new file")
            write_chat(path, self.conversation.saved(with_state=True))
        except (Error, OSError, ValueError, RuntimeError) as error:
            _report_error(error)
        else:
            self.file = path
            note(f"Saved, and kept up to date. Resume with --save {path}")


class _AnswerPrinter:
    """Content goes to standard output, and reasoning, dimmed, to standard error."""

    def __init__(self) -> None:
        self._reasoning = self._began = False

    def show(self, delta: Delta) -> None:
        self._began = True
        if delta.reasoning:
            click.secho(delta.reasoning, err=True, dim=True, nl=False)
            self._reasoning = True
        if delta.content:
            self._end_reasoning()
            print(delta.content, end="", flush=True)

    def end(self, answered: bool) -> None:
        """Every answer ends a line, even an empty one; a refused message does not."""
        self._end_reasoning()
        if answered or self._began:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._reasoning:
            click.echo("\n", err=True)
            self._reasoning = False


def _report_error(error: Exception) -> bool:
    click.ClickException(explain(error)).show()
    return False


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Python can be built without it
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    warned = False
    while True:
        try:
            if sys.stdout.isatty():
                line = input("> ")
            else:  # the prompt must stay out of what is captured
                click.echo("> ", nl=False, err=True)
                line = input()
        except EOFError:
            click.echo(err=True)
            return
        except KeyboardInterrupt:
            click.echo(err=True)
            if warned:
                raise
            # It may have been meant for an answer that had just ended.
            note("Press Ctrl-C again to end the chat.")
            warned = True
        else:
            warned = False
            yield line
