"""A chat's messages, and the session that answers them."""

import base64
import contextlib
import mimetypes
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pyllama import ContextFullError, Error, Image, Model, Result, Session, State, StateError
from pyllama._support.prefix import common_prefix
from pyllama.chat import Delta
from pyllama.chat.format import start_of_next_prompt
from pyllama.chat.options import Chat, ChatOptions
from pyllama.chat.render.truncation import first_kept
from pyllama.cli.chat_file import SavedChat
from pyllama.cli.messages import note
from pyllama.core.media.chunks import chunk_around

_CHAT_OPTIONS = ChatOptions.__annotations__.keys()
# The tokens that reading ahead decodes between two looks at whether it must stop. The next turn
# needs just these tokens, so it loses nothing by waiting for them.
_READ_AT_ONCE = 64


def picture_part(path: Path) -> dict[str, Any]:
    """A message part with the picture's bytes in it, so that a saved chat needs no other file."""
    Image(path)  # raises for a bad file, before the user has typed anything
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    url = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


class Conversation:
    """Keeps every message, though the model may see only the system message and the last turns."""

    def __init__(
        self,
        model: Model,
        session: Session,
        saved: SavedChat,
        options: Mapping[str, Any],
        pictures: Sequence[dict[str, Any]] = (),
    ) -> None:
        self._pictures = list(pictures)  # they go with the first message that gets an answer
        self.messages = saved.messages
        self._model, self._session, self._options = model, session, options
        self.first_in_context = saved.first_in_context
        self._reader: threading.Thread | None = None
        self._stop_reading = threading.Event()
        if saved.state:
            try:
                session.restore(State.from_bytes(saved.state))
            except (StateError, ContextFullError, ValueError):  # a picture may be past n_ubatch
                note("The saved cache does not fit this model or context. The messages are kept.")

    def read_ahead(self) -> None:
        """Decode the start of the next prompt in the background, until the session is needed.

        A template that drops past reasoning makes that prompt differ from what the model wrote.
        """
        self.stop_reading()
        self._stop_reading.clear()
        self._reader = threading.Thread(target=self._read, name="pyllama-read-ahead", daemon=True)
        self._reader.start()

    def stop_reading(self) -> None:
        self._stop_reading.set()
        if self._reader:
            self._reader.join()

    def _read(self) -> None:
        options = {name: self._options[name] for name in self._options.keys() & _CHAT_OPTIONS}
        chat, session = Chat(self.messages, drop_oldest=True, **options), self._session
        with contextlib.suppress(Error, ValueError):  # the next turn meets the same, and shows it
            max_tokens = self._options.get("max_tokens")
            tokens = start_of_next_prompt(self._model, chat, session.n_ctx, max_tokens)
            length = common_prefix(session.tokens, tokens)
            while length < len(tokens) and not self._stop_reading.is_set():
                _, length = chunk_around(tokens, min(length + _READ_AT_ONCE, len(tokens)))
                session.set_context(tokens[:length])

    def saved(self, with_state: bool) -> SavedChat:
        self.stop_reading()
        state = self._session.save().to_bytes() if with_state else b""
        return SavedChat(self.messages, self.first_in_context, state)

    def ask(self, text: str, show: Callable[[Delta], None]) -> Result:
        """Add a question and its answer to `messages`, and pass each piece of the answer to `show`.

        After a Ctrl-C, the answer so far is kept. If it had not begun, the question is dropped too.
        """
        self.stop_reading()
        content = [*self._pictures, {"type": "text", "text": text}] if self._pictures else text
        messages = [*self.messages, {"role": "user", "content": content}]
        try:
            completion = self._session.chat(messages, drop_oldest=True, **self._options)
        except ContextFullError:
            raise ContextFullError(
                f"the message and its answer do not fit in the context of {self._session.n_ctx} "
                "tokens",
                remedies=["shorten it"],
                arguments=["n_ctx"],
            ) from None
        try:
            for delta in completion.stream_deltas():
                show(delta)
        finally:
            completion.cancel()
            result = completion.result()
            if result.tokens or result.finish_reason != "cancelled":
                answer = {**(result.message or {}), "content": result.text}
                self.messages, self._pictures = [*messages, answer], []
                self.first_in_context = first_kept(messages, result.dropped_messages)
        return result
