"""Messages to a prompt, and tokens back to a message. It has no context and no thread.

A request is one `Chat` (options.py), and goes through `prepare` (format.py) in these steps:

1. Check the tools and `tool_choice` (format.py), and `response_format` (answer.py).
2. Write the prompt (prompt.py). That takes the pictures out of the messages (render/pictures.py),
   leaves out old turns if asked to (render/truncation.py), runs the model's template
   (render/template.py, which lists its own steps), and tokenizes the result.
3. Learn the markers that the template puts around reasoning, content and calls (parse/derive.py).
   They are a `Syntax` (parse/syntax.py).
4. If there are tools or a `response_format`, build a grammar from that syntax (grammar.py).

The caller then generates the reply, and feeds it to `PreparedChat.parser()`. That splits it by the
same syntax into reasoning and content as it comes (parse/parser.py), follows the calls as they are
written (parse/call_stream.py), and reads and checks each whole one (parse/calls.py).

No table of model families is kept. What a template accepts (render/probe.py) and how it writes a
reply (parse/derive.py) are both found by running it on samples, and are cached.
"""

from typing import TYPE_CHECKING

from pyllama._support.lazy import lazy_names

__all__ = ["CallFragment", "ChatFormat", "Delta"]

if TYPE_CHECKING:
    from pyllama.chat.format import ChatFormat
    from pyllama.chat.parse.call_stream import CallFragment
    from pyllama.chat.parse.parser import Delta
else:  # Jinja is slow to import, and a program that never chats should not wait for it
    __getattr__ = lazy_names(
        __name__,
        {"CallFragment": "parse.call_stream", "ChatFormat": "format", "Delta": "parse.parser"},
    )
