"""Messages to a prompt, and tokens back to a message. It has no context and no thread."""

from typing import TYPE_CHECKING

from pyllama._support.lazy import lazy_names

__all__ = ["ChatFormat", "Delta"]

if TYPE_CHECKING:
    from pyllama.chat.format import ChatFormat
    from pyllama.chat.parse.parser import Delta
else:  # Jinja is slow to import, and a program that never chats should not wait for it
    __getattr__ = lazy_names(__name__, {"ChatFormat": "format", "Delta": "parse.parser"})
