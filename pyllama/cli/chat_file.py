"""A saved chat: one line of JSON, then a `State` or nothing (docs/architecture.md)."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FORMAT = "pyllama-chat"
_VERSION, _VERSION_WITH_PICTURES = 1, 2


@dataclass
class SavedChat:
    messages: list[dict[str, Any]] = field(default_factory=list)
    first_in_context: int = 0
    """The index of the oldest message that the model still sees, beside the system message."""
    state: bytes = b""

    def set_system_message(self, text: str) -> None:
        if self.messages and self.messages[0]["role"] == "system":
            del self.messages[0]
        elif self.first_in_context:
            self.first_in_context += 1
        self.messages.insert(0, {"role": "system", "content": text})


def read_chat(path: Path) -> SavedChat:
    """Raises for any file that is not a chat, so that it is never overwritten."""
    if not path.exists():
        return SavedChat()
    if not path.is_file():
        raise ValueError(f"{path} is not a file; name a saved chat, or a new file")
    with path.open("rb") as file:
        if not (start := file.read(1)):  # as mktemp leaves it
            return SavedChat()
        header = _header(start + file.readline() if start == b"{" else start)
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
    target = path.resolve()  # a link stays a link
    try:
        descriptor, partial = tempfile.mkstemp(dir=target.parent, prefix=".pyllama-chat-")
        try:
            with open(descriptor, "wb") as file:
                file.write(json.dumps(header, ensure_ascii=False).encode() + b"\n")
                file.write(chat.state)
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot save the chat to {path}: {error.strerror}") from error


def _header(line: bytes) -> dict[str, Any]:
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
    content = message["content"]
    parts = [{"text": content}] if isinstance(content, str) else content
    return " ".join(str(part.get("text", "[picture]")) for part in parts)
