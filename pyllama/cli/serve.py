"""`pyllama serve`."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from pyllama._support.extras import needs_extra
from pyllama.chat.options import EFFORTS
from pyllama.cli import options as shared
from pyllama.cli.command import Command
from pyllama.cli.messages import note
from pyllama.cli.serve_log import logging_to_stderr

if TYPE_CHECKING:
    from pyllama import Context, Engine, Model
    from pyllama.stores import Store

_CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
# Every other option is about the model that writes text.
_FOR_ANY_MODEL = (
    *("embedder", "reranker", "threads", "gpu_layers", "mmap", "verbose", "log_details"),
    *("host", "port", "api_key", "cors_origins", "allowed_hosts", "max_requests"),
    "shutdown_timeout",
)
_FOR_LOADING_THE_MAIN_MODEL = (
    *("filename", "revision", "mmproj", "max_image_tokens", "chat_template"),
    *("context_size", "n_cpu_moe"),
)


def _parse_scales(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> list[tuple[str, float]]:
    try:
        parts = (each.rsplit(":", 1) for each in given)
        return [(path, float(scale)) for path, scale in parts]
    except ValueError:
        raise click.BadParameter("write it as FILE:SCALE, as in pirate.gguf:0.5") from None


def _scaled_files(name: str, what: str) -> Callable[[Any], Any]:
    plain = click.option(name, metavar="FILE", multiple=True, help=f"{what}. May be repeated.")
    scaled = click.option(
        f"{name}-scaled",
        metavar="FILE:SCALE",
        multiple=True,
        callback=_parse_scales,
        help="The same, with a strength other than 1.",
    )
    return lambda command: plain(scaled(command))


def _cache_type(name: str, part: str) -> Callable[[Any], Any]:
    about = f"How the cache holds its {part}: {', '.join(_CACHE_TYPES)}.  [default: f16]"
    return click.option(name, type=click.Choice(_CACHE_TYPES), metavar="TYPE", help=about)


@click.command(cls=Command)
@shared.generation(max_tokens=None)
@click.option(
    "--reasoning-effort",
    type=click.Choice(EFFORTS),
    metavar="LEVEL",
    help=f"How hard the model thinks: {', '.join(EFFORTS)}.  [default: the template's]",
)
@shared.integer("--reasoning-budget", low=-1, help="The most tokens of reasoning; -1 for no limit.")
@shared.template_variables
@click.option("--model-draft", metavar="FILE_OR_REPO", help="A small model that guesses ahead.")
@_cache_type("--cache-type-k", "keys")
@_cache_type("--cache-type-v", "values")
@_scaled_files("--lora", "A LoRA adapter")
@_scaled_files("--control-vector", "A control vector")
@click.option("--embedder", metavar="FILE_OR_REPO", help="A model for /v1/embeddings.")
@click.option("--reranker", metavar="FILE_OR_REPO", help="A model for /v1/rerank.")
@click.option("--name", help="What the model is called in answers.  [default: its file's name]")
@shared.integer("--max-sequences", low=1, help="Requests that run at once.  [default: up to 64]")
@click.option(
    "--cache-ram",
    type=click.IntRange(0, 2**30),
    metavar="MIB",
    help="Memory for prefixes that leave the context.  [default: a quarter of it, up to 8192]",
)
@click.option("--store", metavar="FOLDER_OR_URL", help="A folder or a Redis for cached prefixes.")
@click.option("--host", default="127.0.0.1", show_default=True)
@shared.integer("--port", low=0, high=65535, default=8000, show_default=True, help="0 is any.")
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="PYLLAMA_API_KEY",
    show_envvar=True,
    help="What clients must send as their bearer token.",
)
@click.option(
    "--cors-origin",
    "cors_origins",
    metavar="ORIGIN",
    multiple=True,
    help="Let web pages from there call the server. May be repeated.",
)
@click.option(
    "--allowed-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="A public name under which a server with no key may be reached. May be repeated.",
)
@shared.integer(
    "--max-requests", low=1, default=1024, show_default=True, help="More at once get status 429."
)
@shared.integer(
    "--shutdown-timeout",
    low=0,
    default=30,
    show_default=True,
    help="Seconds for open requests to finish after SIGTERM or Ctrl-C.",
)
@click.option(
    "--log-details",
    is_flag=True,
    help="Also log what may quote a user's text: errors' messages, and unknown fields' names.",
)
@click.pass_context
def serve(context: click.Context, /, **options: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP.

    The options for answers are defaults, which a request's own fields replace. With --embedder or
    --reranker but no --model, only those are served.
    """
    with needs_extra("server", "pyllama serve"):
        from pyllama.server import create_app, listening
    from pyllama.cli.serve_summary import context_summary

    generates = _generates(context)
    shared.check_sampling(options)
    if options["model_draft"] and not options["speculate"]:
        raise click.UsageError("--model-draft guesses ahead, and --no-speculate does not; keep one")
    with contextlib.ExitStack() as stack:
        # Before the long load, so that a port that is taken is known at once.
        listener = stack.enter_context(listening.listen(options["host"], options["port"]))
        options["max_requests"] = listening.fit_open_files(options["max_requests"])
        engine = _engine(options, stack) if generates else None
        embedder = _context(options, options["embedder"])
        reranker = _context(options, options["reranker"], pooling="rank")
        for role, each in (("Embedder", embedder), ("Reranker", reranker)):
            if each:
                note("\n".join(context_summary(role, each)))
        # A server that listens to other machines is meant to be reached, by whatever name.
        own_name = options["host"] if listening.is_loopback(listener) else "*"
        hosts = [own_name, *options["allowed_hosts"]]
        app = create_app(
            engine,
            embedder=embedder,
            reranker=reranker,
            allowed_hosts=hosts,
            **_defaults(options, engine) if engine else {},
            **{name: options[name] for name in ("name", "api_key", "cors_origins", "max_requests")},
        )
        if not listening.is_loopback(listener) and options["api_key"] is None:
            message = "anyone who can reach this machine can use the server; set --api-key"
            warnings.warn(message, stacklevel=1)
        verbose = shared.is_verbose()
        with logging_to_stderr(verbose, options["log_details"]):
            note(f"Serving at {listening.url_of(listener)}/v1")
            listening.serve(app, listener, engine, options["shutdown_timeout"], verbose)


def _generates(context: click.Context) -> bool:
    """Whether a model that writes text is to be served. If not, its options are refused."""
    given = [
        each
        for each in context.command.params
        if context.get_parameter_source(each.name or "") is ParameterSource.COMMANDLINE
    ]
    names = {each.name for each in given}
    if "model" in names or not (context.params["embedder"] or context.params["reranker"]):
        return True
    for each in given:
        if each.name not in _FOR_ANY_MODEL:
            raise click.UsageError(f"{max(each.opts, key=len)} needs --model")
    return False


def _engine(options: dict[str, Any], stack: contextlib.ExitStack) -> "Engine":
    """Load the engine, which the stack closes, and say what it is."""
    from pyllama import Adapter, ControlVector, Engine
    from pyllama.cli.serve_summary import engine_summary

    store, draft, params = _store(options["store"]), None, shared.context_params(options)
    if options["model_draft"]:  # first, so that the main model's layers are fitted beside it
        draft = stack.enter_context(_other_model(options, options["model_draft"]))
        params["speculate"] = draft
    model = stack.enter_context(shared.load_model(options))
    kinds: dict[str, Any] = {"lora": Adapter, "control_vector": ControlVector}
    adapters = {
        stack.enter_context(kind(model, Path(path).expanduser())): scale
        for name, kind in kinds.items()
        for path, scale in [*((path, 1.0) for path in options[name]), *options[f"{name}_scaled"]]
    }
    engine = Engine(
        model,
        max_sequences=options["max_sequences"],
        store=store,
        max_parked_bytes=None if options["cache_ram"] is None else options["cache_ram"] << 20,
        adapters=adapters,
        type_k=options["cache_type_k"],
        type_v=options["cache_type_v"],
        **params,
    )
    stack.enter_context(engine)
    note("\n".join(engine_summary(engine, options["name"], draft)))
    return engine


def _defaults(options: dict[str, Any], engine: "Engine") -> dict[str, Any]:
    """The arguments of `create_app` for what a request leaves out."""
    names = ("max_tokens", "stop", "reasoning_effort", "reasoning_budget", "template_variables")
    defaults = {name: options[name] for name in names}
    if defaults["reasoning_budget"] == -1:
        del defaults["reasoning_budget"]
    if not shared.sampling_fields(options):
        return {"defaults": defaults}
    with engine.model as model:
        return {"defaults": defaults, "sampling": shared.sampling(options, model)}


def _store(place: str | None) -> "Store | None":
    from pyllama.stores import DirectoryStore, RedisStore

    if place is None:
        return None
    return RedisStore(place) if "://" in place else DirectoryStore(place)


def _other_model(options: dict[str, Any], source: str) -> "Model":
    return shared.load_model(
        options | dict.fromkeys(_FOR_LOADING_THE_MAIN_MODEL) | {"model": source}
    )


def _context(options: dict[str, Any], source: str | None, **params: Any) -> "Context | None":
    from pyllama import Context

    if source is None:
        return None
    with _other_model(options, source) as model:
        return Context(model, n_threads=options["threads"], embeddings=True, **params)
