"""A chat's messages, and which of them fit in a session."""

import bisect

from pyllama import ContextFullError, Model, Session, State, StateError
from pyllama.cli.chat_file import SavedChat
from pyllama.cli.messages import note

Message = dict[str, str]


class Dialogue:
    """Keeps every message. The model sees the system message and the latest turns."""

    def __init__(self, model: Model, session: Session, saved: SavedChat) -> None:
        self.messages = saved.messages
        self.session = session
        self._model = model
        self._first = 0
        if saved.state:
            try:
                session.restore(State.from_bytes(saved.state))
                self._first = saved.first_in_context
            except (StateError, ContextFullError):
                note("The saved cache does not fit this model or context. The messages are kept.")

    def saved(self, with_state: bool) -> SavedChat:
        state = self.session.save().to_bytes() if with_state else b""
        return SavedChat(self.messages, self._first, state)

    def ask(self, text: str, max_tokens: int | None) -> Message:
        """Decode what is new, and return the answer to fill in. If it raises, nothing is added."""
        messages = [*self.messages, {"role": "user", "content": text}]
        n_ctx, first = self.session.n_ctx, self._first
        answer_room = n_ctx // 4 if max_tokens is None else min(max_tokens, n_ctx // 4)
        prompt = self._prompt(messages, first)
        if len(prompt) + answer_room >= n_ctx:
            # What is left has to be decoded again, so make room for many turns at once.
            first = self._first_that_fits(messages, n_ctx // 2)
            prompt = self._prompt(messages, first)
        if len(prompt) >= n_ctx:
            raise ContextFullError(
                f"the message makes a prompt of {len(prompt)} tokens, and the context holds "
                f"{n_ctx} with the answer; shorten it, or raise --context-size"
            )
        self.session.set_context(prompt)
        if any(each["role"] != "system" for each in messages[self._first : first]):
            note("The context is full, so the model no longer sees the oldest messages.")
        answer = {"role": "assistant", "content": ""}
        self.messages, self._first = [*messages, answer], first
        return answer

    def _prompt(self, messages: list[Message], first: int) -> list[int]:
        system = [each for each in messages[:first] if each["role"] == "system"]
        return self._model.chat_prompt(system + messages[first:])

    def _first_that_fits(self, messages: list[Message], room: int) -> int:
        """The oldest turn from which on they take no more than `room`, or else the newest."""
        turns = [i for i in range(self._first, len(messages)) if messages[i]["role"] == "user"]

        def fits(first: int) -> bool:
            return len(self._prompt(messages, first)) <= room

        return turns[bisect.bisect_left(turns, True, hi=len(turns) - 1, key=fits)]
