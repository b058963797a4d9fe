"""Checking a chat template that a user gives in place of the model's own."""

import json

from pyllama.chat.render.sandbox import CompiledTemplate


def check_template(source: object) -> None:
    """Raise unless `source` is Jinja that writes a chat.

    Any plain text is valid Jinja. So a file's name, or a name such as "chatml", would compile, and
    would then be the whole prompt.
    """
    if not isinstance(source, str):
        raise TypeError(
            f"chat_template must be a template's text, not {type(source).__name__}; "
            "read a file with Path.read_text()"
        )
    if _is_json(source):
        raise ValueError('the chat template is JSON; give only the text of its "chat_template"')
    try:
        source.encode()  # a lone surrogate would be taken for a control token
        variables = CompiledTemplate(source).variables
    except Exception as error:
        place = f" in line {line}" if (line := getattr(error, "lineno", None)) else ""
        raise ValueError(f"the chat template is not valid Jinja{place}: {error}") from error
    if "messages" not in variables:
        raise ValueError(
            f"the chat template {source!r:.60} never reads `messages`; "
            "give the text of a Jinja template, and not its name"
        )


def _is_json(source: str) -> bool:
    """A `tokenizer_config.json` may compile, and would put all its fields into the prompt."""
    try:
        return isinstance(json.loads(source), dict | list | str)
    except (ValueError, RecursionError):
        return False
