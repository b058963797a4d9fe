"""`pyllama chat`."""

import sys
from pathlib import Path
from typing import Any

import click

from pyllama.cli import options as shared
from pyllama.cli.chat_file import SavedChat, read_chat, write_chat
from pyllama.cli.command import Command
from pyllama.cli.text import Text


@click.command(cls=Command)
@click.option("--system", type=Text(), help="The system message. It replaces a saved one.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the chat in this file, and resume it if the file exists.",
)
@shared.image
@shared.template_variables
@shared.generation(max_tokens=None)
def chat(system: str | None, save: Path | None, **options: Any) -> None:
    """Talk with a model. Piped input is one message on each line.

    At a terminal, Ctrl-C stops an answer, /save FILE saves the chat, and /exit or Ctrl-D ends it.
    Pictures go with the first message.
    """
    from pyllama import Sampler, Session
    from pyllama.cli.chat_loop import ChatLoop
    from pyllama.cli.conversation import Conversation, picture_part

    shared.check_sampling(options)
    pictures = [picture_part(path) for path in options["images"]]
    saved = read_chat(save) if save else SavedChat()
    if system is not None:
        saved.set_system_message(system)
    with shared.load_model(options) as model:
        if model.chat_template is None:
            raise ValueError(
                f"{model.path} has no chat template; give one with --chat-template FILE, "
                "or continue plain text with `pyllama run`"
            )
        sampling = shared.sampling(options, model)
        # Find a bad grammar, or a file that cannot be written, before the user types anything.
        Sampler(model, sampling).close()
        if save and not save.exists():
            write_chat(save, saved)
        with Session(model, **shared.context_params(options)) as session:
            settings = {
                name: options[name] for name in ("max_tokens", "stop", "template_variables")
            }
            settings["sampling"] = sampling
            conversation = Conversation(model, session, saved, settings, pictures)
            del saved  # the session has restored its state, whose bytes can take gigabytes
            if not ChatLoop(conversation, save).run():
                sys.exit(1)
