"""Messages to a prompt, and tokens back to a message. It has no context and no thread."""

from pyllama.chat.format import ChatFormat
from pyllama.chat.parser import Delta

__all__ = ["ChatFormat", "Delta"]
