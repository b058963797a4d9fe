"""Past replies that come back whole, as "<think>Hm.</think>Yes.", with their reasoning in tags.

Only a block at the very start of an assistant's message counts. Any other tag in it is text.
"""

import re
from collections.abc import Callable, Iterable

from pyllama.chat.render.messages import Message, part_text

Tags = tuple[str, str]
"""What opens a block of reasoning, and what closes it."""

THINK: Tags = "<think>", "</think>"
"""Chat front ends put these around the reasoning of any model."""

_THINK_CLOSER = re.compile(r"([<\[])/([\w:|]*think[\w:]*[>\]])", re.IGNORECASE)


def tags_mentioned_in(template: str) -> Tags | None:
    found = _THINK_CLOSER.search(template)
    return found and (found[1] + found[2], found[0])


def with_opening_tag(message: Message) -> Message:
    """Put back the tag that the prompt had written, if the closing one has a line to itself."""
    content = message.get("content")
    if _may_hold_reasoning(message) and isinstance(content, str):
        before, closed, _ = content.partition(f"\n{THINK[1]}\n")
        if closed and not any(tag in before for tag in THINK):
            return message | {"content": f"{THINK[0]}\n{content}"}
    return message


def with_reasoning_apart(message: Message, known: Iterable[Tags]) -> Message:
    """The message with its leading block moved to `reasoning_content`."""
    if found := _leading_block(message, known):
        (opener, closer), text = found
        reasoning, closed, answer = text.lstrip().removeprefix(opener).partition(closer)
        if closed:
            fields = {"reasoning_content": reasoning.strip(), "content": answer.lstrip("\n")}
            return message | fields
    return message


def with_trusted_tags(
    message: Message, known: Iterable[Tags], trust: Callable[[str], str], may_be_open: bool
) -> Message:
    """The message with the tags of its leading block left in place, as markers."""
    if found := _leading_block(message, known):
        (opener, closer), text = found
        if may_be_open or closer in text:
            text = text.replace(opener, trust(opener), 1).replace(closer, trust(closer), 1)
            return message | {"content": text}
    return message


def _may_hold_reasoning(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("reasoning_content")


def _leading_block(message: Message, known: Iterable[Tags]) -> tuple[Tags, str] | None:
    """The tags with which the message starts, and its whole text."""
    if not _may_hold_reasoning(message):
        return None
    content = message.get("content")
    texts = list(map(part_text, content)) if isinstance(content, list) else [content]
    if not all(isinstance(each, str) for each in texts):
        return None
    text = "".join(map(str, texts))
    return next(((tags, text) for tags in known if text.lstrip().startswith(tags[0])), None)
