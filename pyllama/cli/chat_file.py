"""The file of `pyllama chat --save`. docs/architecture.md specifies the format.

The first line is a JSON object with the messages. After it come the bytes of the session's `State`,
which are optional: they only save decoding the messages again.
"""

import json
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyllama._support.files import write_atomically

_FORMAT = "pyllama-chat"
_VERSION, _VERSION_WITH_PICTURES = 1, 2


@dataclass
class SavedChat:
    messages: list[dict[str, Any]] = field(default_factory=list)
    first_in_context: int = 0
    """The index of the oldest message that the model still sees, apart from the system message."""
    state: bytes = b""

    def set_system_message(self, text: str) -> None:
        if self.messages and self.messages[0]["role"] == "system":
            del self.messages[0]
        elif self.first_in_context:  # the new message moves all the others up by one
            self.first_in_context += 1
        self.messages.insert(0, {"role": "system", "content": text})


def read_chat(path: Path) -> SavedChat:
    """The chat in the file. A missing or empty file is a new chat.

    Any other file is a `ValueError`, which keeps the caller from overwriting it.
    """
    if not path.exists():
        return SavedChat()
    if not path.is_file():
        raise ValueError(f"{path} is not a file; name a saved chat, or a new file")
    with path.open("rb") as file:
        if not (start := file.read(1)):  # an empty file, such as mktemp makes
            return SavedChat()
        # A file of another kind, such as a model, may have a first line of gigabytes.
        header = _parse_header(start + file.readline() if start == b"{" else start)
        if header.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a saved chat, or is damaged; name another file")
        if (version := header.get("version")) not in (_VERSION, _VERSION_WITH_PICTURES):
            raise ValueError(f"{path} has chat format {version!r:.20}; upgrade pyllama to open it")
        messages, first = header.get("messages"), header.get("first_in_context")
        if not isinstance(messages, list) or not all(
            _is_message(each, version) for each in messages
        ):
            raise ValueError(f"{path} is damaged: each message needs a role and content, as text")
        in_range = type(first) is int and 0 <= first <= len(messages)
        return SavedChat(messages, header["first_in_context"] if in_range else 0, file.read())


def write_chat(path: Path, chat: SavedChat) -> None:
    """Replace the file whole, or leave it as it was."""
    has_pictures = any(isinstance(message["content"], list) for message in chat.messages)
    header = {
        "format": _FORMAT,
        "version": _VERSION_WITH_PICTURES if has_pictures else _VERSION,
        "messages": chat.messages,
        "first_in_context": chat.first_in_context,
    }

    def write(partial: Path) -> None:
        # A chat is private, so only its owner may read the file.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(header, ensure_ascii=False).encode() + b"\n")
            file.write(chat.state)

    target = path.resolve()  # replace the file that a symbolic link points to, not the link
    partial = target.parent / f".pyllama-chat-{secrets.token_hex(8)}"
    try:
        write_atomically(target, write, partial=partial)
    except OSError as error:
        raise OSError(f"cannot save the chat to {path}: {error.strerror}") from error


def _parse_header(line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) else {}


def _is_message(message: object, version: int) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list) and version == _VERSION_WITH_PICTURES:
        return all(isinstance(part, dict) for part in content)
    return isinstance(content, str)


def shown_text(message: dict[str, Any]) -> str:
    """The message's content for a terminal, with "[picture]" in place of each picture."""
    content = message["content"]
    parts = [{"text": content}] if isinstance(content, str) else content
    return " ".join(str(part.get("text", "[picture]")) for part in parts)
