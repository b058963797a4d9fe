"""The options that several commands share."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pyllama._model_source import locate_model
from pyllama.cli.text import FileText, Text
from pyllama.hub import DEFAULT_MODEL

if TYPE_CHECKING:
    from pyllama import Model, Sampling

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_MAX_TOKENS = 256
_SAMPLING = ("temperature", "top_k", "top_p", "repeat_penalty", "seed", "grammar", "json_schema")


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _show_log(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("pyllama").setLevel(logging.INFO)


def _integer(*names: str, low: int, high: int | None = None, **more: Any) -> Callable[[Any], Any]:
    return click.option(*names, type=click.IntRange(low, high), metavar="N", **more)


def model_name(default: str | None = DEFAULT_MODEL) -> Callable[[Command], Command]:
    return _together(
        click.option(
            "-m",
            "--model",
            default=default,
            show_default=True,
            metavar="FILE_OR_REPO",
            help="A GGUF file, or a Hugging Face repository as owner/name.",
        ),
        click.option("--filename", metavar="NAME", help="Which GGUF file of the repository."),
        click.option(
            "-v",
            "--verbose",
            is_flag=True,
            expose_value=False,
            callback=_show_log,
            help="Show llama.cpp's log on standard error.",
        ),
    )


def generation(max_tokens: int | None) -> Callable[[Command], Command]:
    return _together(
        model_name(),
        _integer(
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
            help="0 always takes the likeliest token.  [default: 0.8]",
        ),
        _integer("--top-k", low=0, help="Draw from the N likeliest tokens.  [default: 40]"),
        click.option(
            "--top-p",
            type=float,
            metavar="P",
            help="Draw from the likeliest tokens that add up to P.  [default: 0.95]",
        ),
        click.option(
            "--repeat-penalty",
            type=float,
            metavar="X",
            help="Above 1, recent tokens become less likely.  [default: 1]",
        ),
        _integer("--seed", low=0, help="Makes a run repeatable.  [default: random]"),
        click.option("--stop", type=Text(), multiple=True, help="End before it. May be repeated."),
        click.option("--grammar", type=FileText(), help="A GBNF grammar that answers must follow."),
        click.option("--json-schema", type=FileText(), help="A schema that answers must follow."),
        _integer(
            "-c",
            "--context-size",
            low=1,
            help="In tokens.  [default: the model's own, at most 4096]",
        ),
        _integer("--threads", low=1, help="[default: the CPUs that it may use]"),
        _integer("--gpu-layers", low=-1, help="Layers on the GPU: 0 for none, -1 for all."),
    )


def sampling_fields(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _SAMPLING if options[name] is not None}


def sampling(options: dict[str, Any]) -> "Sampling":
    from pyllama import Sampling

    return Sampling(**sampling_fields(options))


def context_params(options: dict[str, Any]) -> dict[str, Any]:
    return {"n_ctx": options["context_size"], "n_threads": options["threads"]}


def load_model(options: dict[str, Any]) -> "Model":
    from pyllama import Model

    path = locate_model(options["model"], options["filename"])
    return Model(path, n_gpu_layers=options["gpu_layers"])
