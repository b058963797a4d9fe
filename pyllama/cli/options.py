"""The options that several commands share, and the objects that are made from them.

The first half has decorators that add options to a command. The functions in the second half take
the dictionary of values that click then passes to the command.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pyllama.cli.text import FileText, Text
from pyllama.hub import DEFAULT_MODEL
from pyllama.hub.source import is_repository, locate_model

if TYPE_CHECKING:
    from pyllama import Model, Sampling

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_MAX_TOKENS = 256
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "grammar", "json_schema"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """One decorator that adds all these options, which `--help` lists in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _show_log(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("pyllama").setLevel(logging.INFO)


def is_verbose() -> bool:
    return logging.getLogger("pyllama").isEnabledFor(logging.INFO)


def integer(*names: str, low: int, high: int | None = None, **more: Any) -> Callable[[Any], Any]:
    return click.option(*names, type=click.IntRange(low, high), metavar="N", **more)


def model_name(default: str | None = DEFAULT_MODEL) -> Callable[[Command], Command]:
    return _together(
        click.option(
            "-m",
            "--model",
            default=default,
            show_default=True,
            metavar="FILE_OR_REPO",
            help="A GGUF file, or a Hugging Face repository as owner/name or owner/name:Q4_K_M.",
        ),
        click.option(
            "--filename",
            metavar="NAME",
            help="Which GGUF file of the repository; may be a pattern.",
        ),
        click.option(
            "--revision", metavar="NAME", help="A branch, tag or commit of the repository."
        ),
        click.option(
            "-v",
            "--verbose",
            is_flag=True,
            expose_value=False,
            callback=_show_log,
            help="Show llama.cpp's log on standard error.",
        ),
    )


def _check_template(
    context: click.Context, parameter: click.Parameter, source: str | None
) -> str | None:
    if source is not None:
        from pyllama.chat.given_template import check_template

        try:
            check_template(source)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return source


chat_template = click.option(
    "--chat-template",
    type=FileText(),
    callback=_check_template,
    help="A Jinja chat template.  [default: the model's own]",
)
mmproj = _together(
    click.option(
        "--mmproj",
        metavar="FILE",
        help="A vision model's projector: a GGUF file, or one of the repository.  "
        "[default: the repository's own]",
    ),
    integer("--max-image-tokens", low=1, high=2**16, help="Pictures are scaled to at most that."),
)
image = click.option(
    "--image",
    "images",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="A picture to ask about. May be repeated.",
)
compute = _together(
    integer(
        "-c", "--context-size", low=1, help="In tokens.  [default: grows up to the model's own]"
    ),
    integer("--threads", low=1, help="[default: the CPUs that it may use]"),
    integer(
        "--gpu-layers",
        low=-1,
        help="Layers on the GPU: 0 for none, -1 for all.  [default: as many as fit]",
    ),
    integer(
        "--n-cpu-moe",
        low=-1,
        help="Layers whose experts stay on the CPU: -1 for all.  [default: as few as must]",
    ),
    click.option(
        "--mmap",
        is_flag=True,
        help="Run the model from its file, as one larger than memory must. Do not overwrite it.",
    ),
)


def generation(max_tokens: int | None) -> Callable[[Command], Command]:
    """The options of a command that generates text. `max_tokens` is the default of `-n`."""
    return _together(
        model_name(),
        mmproj,
        chat_template,
        integer(
            "-n",
            "--max-tokens",
            low=0,
            default=max_tokens,
            show_default=True,
            help="The most tokens in an answer.",
        ),
        click.option(
            "--temperature",
            type=float,
            metavar="T",
            help="0 always takes the likeliest token.  [default: the model's, or 0.8]",
        ),
        integer(
            "--top-k",
            low=0,
            help="Draw from the N likeliest tokens.  [default: the model's, or 40]",
        ),
        click.option(
            "--top-p",
            type=float,
            metavar="P",
            help="Draw from the likeliest tokens that add up to P.  "
            "[default: the model's, or 0.95]",
        ),
        click.option(
            "--min-p",
            type=float,
            metavar="P",
            help="Skip tokens less than P times as likely as the best.  "
            "[default: the model's, or 0.05]",
        ),
        click.option(
            "--repeat-penalty",
            type=float,
            metavar="X",
            help="Above 1, recent tokens become less likely.  [default: the model's, or 1]",
        ),
        click.option(
            "--presence-penalty",
            type=float,
            metavar="X",
            help="Above 0, a token that is in the answer becomes less likely.  [default: 0]",
        ),
        click.option(
            "--frequency-penalty",
            type=float,
            metavar="X",
            help="The same, for each time that it is there.  [default: 0]",
        ),
        integer("--seed", low=0, help="Makes a run repeatable.  [default: random]"),
        click.option("--stop", type=Text(), multiple=True, help="End before it. May be repeated."),
        click.option("--grammar", type=FileText(), help="A GBNF grammar that answers must follow."),
        click.option("--json-schema", type=FileText(), help="A schema that answers must follow."),
        click.option(
            "--speculate/--no-speculate",
            "--spec-default",
            default=True,
            help="Guess ahead where the text repeats itself, which is faster.  [default: on]",
        ),
        compute,
    )


def _parse_template_variables(
    context: click.Context, parameter: click.Parameter, settings: tuple[str, ...]
) -> dict[str, Any] | None:
    variables = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or not name.isidentifier():
            raise click.BadParameter(f"write it as NAME=VALUE, not as {setting!r:.80}")
        if name in variables:
            raise click.BadParameter(f"{name} is given twice; keep one")
        try:
            # Accept Python's spelling too: to a template, the text "False" would be true.
            variables[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            variables[name] = text
    return variables or None


template_variables = click.option(
    "--template-variable",
    "template_variables",
    type=Text(),
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_template_variables,
    help="For the chat template, as in enable_thinking=false. May be repeated.",
)


def sampling_fields(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Sampling` that the user gave."""
    return {name: options[name] for name in _SAMPLING if options[name] is not None}


def check_sampling(options: dict[str, Any]) -> None:
    """Refuse a bad value before the model is fetched and loaded."""
    from pyllama import Sampling

    Sampling(**sampling_fields(options))


def sampling(options: dict[str, Any], model: "Model") -> "Sampling":
    from pyllama import Sampling

    return Sampling.from_model(model, **sampling_fields(options))


def context_params(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a `Session` or an `Engine`."""
    names = {"n_ctx": "context_size", "n_threads": "threads", "speculate": "speculate"}
    return {argument: options[option] for argument, option in names.items()}


def load_model(options: dict[str, Any]) -> "Model":
    from pyllama import Model

    source, mmproj = options["model"], options["mmproj"]
    params: dict[str, Any] = {
        "chat_template": options["chat_template"],
        "n_gpu_layers": options["gpu_layers"],
        "max_image_tokens": options["max_image_tokens"],
        "n_cpu_moe": options["n_cpu_moe"],
    }
    if options["gpu_layers"] is None:
        params["fit_ctx"] = options["context_size"]
    if options["mmap"]:  # use_extra_bufts would repack the weights, which copies them to memory
        params |= {"use_mmap": True, "use_extra_bufts": False}
    mmproj_is_local = mmproj and Path(mmproj).expanduser().exists()
    if is_repository(source, options["filename"]) and not mmproj_is_local:
        model = Model.from_hub(
            source,
            options["filename"],
            revision=options["revision"],
            mmproj=mmproj or True,  # True takes the repository's own projector, if it has one
            **params,
        )
    else:
        path = locate_model(source, options["filename"], options["revision"])
        projector = mmproj and Path(mmproj).expanduser()
        model = Model(path, mmproj=projector, **params)
    if options.get("images") and not model.has_vision:
        model.close()
        raise click.UsageError("--image needs a vision model's projector; name it with --mmproj")
    return model
