"""`pyllama run`."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from pyllama.cli import options as shared
from pyllama.cli.command import Command
from pyllama.cli.messages import CUT_OFF_BY_CONTEXT, note
from pyllama.cli.text import Text, checked, open_text


@click.command(cls=Command)
@click.argument("prompt", type=Text(), required=False)
@shared.image
@shared.generation(shared.DEFAULT_MAX_TOKENS)
@click.pass_context
def run(context: click.Context, /, prompt: str | None, **options: Any) -> None:
    """Stream the continuation of PROMPT, or of standard input.

    With --image or --chat-template, PROMPT is a user's message, put in the chat format.
    """
    if prompt is None or prompt == "-":
        prompt = _read_prompt()
    if not prompt:
        raise click.UsageError("the prompt is empty; give it as an argument or on standard input")
    from pyllama import Image, Session

    shared.check_sampling(options)
    images = [Image(path) for path in options["images"]]
    with (
        shared.load_model(options) as model,
        Session(model, **shared.context_params(options)) as session,
    ):
        settings = {
            "max_tokens": options["max_tokens"],
            "sampling": shared.sampling(options, model),
            "stop": options["stop"],
        }
        if (images or options["chat_template"]) and model.chat_template:
            content = [*images, {"type": "text", "text": prompt}]
            completion = session.chat([{"role": "user", "content": content}], **settings)
        else:
            session.advance([*images, prompt])
            completion = session.complete(**settings)
        try:
            for piece in completion:
                print(piece, end="", flush=True)
        finally:
            if sys.stdout.isatty():
                print()
        finish_reason = completion.result().finish_reason

    limit_chosen = context.get_parameter_source("max_tokens") is not ParameterSource.DEFAULT
    if finish_reason == "context_full":
        note(CUT_OFF_BY_CONTEXT)
    elif finish_reason == "length" and not limit_chosen:
        note(f"Cut off after {options['max_tokens']} tokens. Raise --max-tokens for more.")


def _read_prompt() -> str:
    source = open_text("-")
    if source.isatty():
        note("Type the prompt, then Ctrl-D on a new line.")
    # Editors and `echo` add a final newline, after which the model would not continue the line.
    return checked(source.read(), "standard input").removesuffix("\n")
