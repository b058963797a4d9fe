"""A chat's messages, and the session that answers them."""

import base64
import mimetypes
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pyllama import ContextFullError, Image, Result, Session, State, StateError
from pyllama.chat import Delta
from pyllama.chat.render.truncation import first_kept
from pyllama.cli.chat_file import SavedChat
from pyllama.cli.messages import note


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
        session: Session,
        saved: SavedChat,
        options: Mapping[str, Any],
        pictures: Sequence[dict[str, Any]] = (),
    ) -> None:
        self._pictures = list(pictures)  # they go with the first message that gets an answer
        self.messages = saved.messages
        self._session, self._options = session, options
        self.first_in_context = saved.first_in_context
        if saved.state:
            try:
                session.restore(State.from_bytes(saved.state))
            except (StateError, ContextFullError, ValueError):  # a picture may be past n_ubatch
                note("The saved cache does not fit this model or context. The messages are kept.")

    def saved(self, with_state: bool) -> SavedChat:
        state = self._session.save().to_bytes() if with_state else b""
        return SavedChat(self.messages, self.first_in_context, state)

    def ask(self, text: str, show: Callable[[Delta], None]) -> Result:
        """Add a question and its answer to `messages`, and pass each piece of the answer to `show`.

        After a Ctrl-C, the answer so far is kept. If it had not begun, the question is dropped too.
        """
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
