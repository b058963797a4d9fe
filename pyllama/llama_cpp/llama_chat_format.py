"""Chat handlers, and the names by which `chat_format=` finds them.

A *handler* takes `llama=` and the arguments of `create_chat_completion`, and returns its result. A
*formatter* only turns messages into the text of a prompt.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, TypeVar

from pyllama.hub import fetch_projector
from pyllama.llama_cpp.chat_arguments import Asked
from pyllama.llama_cpp.chats import as_call, chat, chat_by_completion
from pyllama.llama_cpp.completions import stop_strings
from pyllama.llama_cpp.downloads import fetch_file
from pyllama.llama_cpp.llama_grammar import JSON_GBNF, LlamaGrammar
from pyllama.llama_cpp.llama_types import Json
from pyllama.llama_cpp.runtime import runtime_of
from pyllama.llama_cpp.sampling import StoppingCriteriaList
from pyllama.llama_cpp.templates import FORMATS, LLAVA, MOONDREAM, Format


@dataclass
class ChatFormatterResponse:
    prompt: str
    stop: str | list[str] | None = None
    stopping_criteria: StoppingCriteriaList | None = None
    added_special: bool = False
    """Whether the prompt spells its BOS token itself."""


ChatFormatter: TypeAlias = Callable[..., ChatFormatterResponse]
LlamaChatCompletionHandler: TypeAlias = Callable[..., Any]
Registered = TypeVar("Registered", bound=Callable[..., Any])


class LlamaChatCompletionHandlerNotFoundException(ValueError):
    """`chat_format` names no format."""


@dataclass(frozen=True)
class TemplateHandler:
    """Renders with pyllama, so that nothing in a message can become a control token."""

    chosen: Format
    stop_token_ids: Sequence[int] = ()

    def __call__(self, *, llama: Any, **arguments: Any) -> Json | Iterator[Json]:
        model = runtime_of(llama).model
        stop = [model.detokenize([token], special=True) for token in self.stop_token_ids]
        return chat(llama, self.chosen._replace(stop=(*self.chosen.stop, *stop)), arguments)


@dataclass(frozen=True)
class FormatterHandler:
    """Completes the text that a program's own formatter writes."""

    formatter: ChatFormatter

    def __call__(self, *, llama: Any, **arguments: Any) -> Json | Iterator[Json]:
        asked = Asked.of(arguments)
        if asked.tool_choice not in ("auto", "none"):
            raise ValueError(
                f"tool_choice={asked.tool_choice!r:.80} needs a template, and a formatter gives "
                "only text; name one tool, or use a Jinja2ChatFormatter"
            )
        names = "messages", "functions", "function_call", "tools", "tool_choice"
        written = self.formatter(**{name: arguments[name] for name in names})
        match asked.response_format:
            case None:
                pass
            case {"json_schema": {"schema": schema}}:
                arguments["grammar"] = LlamaGrammar.from_json_schema(json.dumps(schema))
            case {"type": "json_object"}:
                arguments["grammar"] = LlamaGrammar.from_string(JSON_GBNF)
            case other:
                raise ValueError(f'response_format must have the type "json_object": {other!r:.80}')
        prompt = llama.tokenize(written.prompt.encode(), not written.added_special, True)
        arguments["stopping_criteria"] = written.stopping_criteria
        answer = chat_by_completion(llama, prompt, stop_strings(written.stop), arguments)
        return as_call(asked.named_tool, answer)


class Jinja2ChatFormatter:
    def __init__(
        self,
        template: str,
        eos_token: str,
        bos_token: str,
        add_generation_prompt: bool = True,
        stop_token_ids: Sequence[int] | None = None,
    ) -> None:
        self.template, self.eos_token, self.bos_token = template, eos_token, bos_token
        self.add_generation_prompt, self.stop_token_ids = add_generation_prompt, stop_token_ids

    def __call__(self, *, messages: Sequence[Json], **variables: Any) -> ChatFormatterResponse:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # it is slow to import

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False, **how}
        )
        jinja.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        template = jinja.from_string(self._source())
        prompt = template.render(messages=messages, add_generation_prompt=True, **variables)
        return ChatFormatterResponse(prompt, [self.eos_token], added_special=True)

    def to_chat_handler(self) -> LlamaChatCompletionHandler:
        chosen = Format(self._source(), (self.eos_token,) if self.eos_token else ())
        return TemplateHandler(chosen, tuple(self.stop_token_ids or ()))

    def _source(self) -> str:
        """The template, with this formatter's values set at its start."""
        values: Json = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        if not self.add_generation_prompt:
            values["add_generation_prompt"] = False
        statements = (
            f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}"
            for name, value in values.items()
        )
        # Jinja drops the newline after a statement. This one keeps it from taking the template's.
        return "".join(statements) + "\n" + self.template


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def chat_formatter_to_chat_completion_handler(
    chat_formatter: ChatFormatter,
) -> LlamaChatCompletionHandler:
    if type(chat_formatter) is Jinja2ChatFormatter:
        return chat_formatter.to_chat_handler()
    return FormatterHandler(chat_formatter)


def hf_tokenizer_config_to_chat_formatter(
    tokenizer_config: Mapping[str, Any], add_generation_prompt: bool = True
) -> Jinja2ChatFormatter:
    template, eos, bos = (tokenizer_config[n] for n in ("chat_template", "eos_token", "bos_token"))
    return Jinja2ChatFormatter(template, eos, bos or "", add_generation_prompt)


def hf_tokenizer_config_to_chat_completion_handler(
    tokenizer_config: Mapping[str, Any], add_generation_prompt: bool = True
) -> LlamaChatCompletionHandler:
    formatter = hf_tokenizer_config_to_chat_formatter(tokenizer_config, add_generation_prompt)
    return formatter.to_chat_handler()


def _formatter(name: str) -> ChatFormatter:
    template, stop, _ = FORMATS[name]
    render = Jinja2ChatFormatter(template or "", "", "")
    return lambda messages, **_: ChatFormatterResponse(render(messages=messages).prompt, list(stop))


format_chatml, format_llama2, format_llama3, format_mistral_instruct = map(
    _formatter, ("chatml", "llama-2", "llama-3", "mistral-instruct")
)

_handlers: dict[str, LlamaChatCompletionHandler] = {
    name: TemplateHandler(chosen) for name, chosen in FORMATS.items()
}


def register_chat_completion_handler(name: str) -> Callable[[Registered], Registered]:
    def register(handler: Registered) -> Registered:
        if _handlers.setdefault(name, handler) is not handler:
            raise ValueError(f"there is a chat format {name!r} already; choose another name")
        return handler

    return register


def register_chat_format(name: str) -> Callable[[Registered], Registered]:
    def register(formatter: Registered) -> Registered:
        register_chat_completion_handler(name)(chat_formatter_to_chat_completion_handler(formatter))
        return formatter

    return register


def get_chat_completion_handler(name: str) -> LlamaChatCompletionHandler:
    if name not in _handlers:
        raise LlamaChatCompletionHandlerNotFoundException(
            f"chat_format={name!r} is not supported; leave it out to use the model's own template, "
            f"or choose from {', '.join(sorted(_handlers))}"
        )
    return _handlers[name]


def handler_for(name: str | None, metadata: Mapping[str, str]) -> LlamaChatCompletionHandler:
    """The handler for a `chat_format`, which may name one of the templates in the model's file."""
    if name in (None, "chat_template.default"):
        has_template = "tokenizer.chat_template" in metadata
        return TemplateHandler(Format(None) if has_template else FORMATS["llama-2"])
    if template := metadata.get(f"tokenizer.{name}"):
        return TemplateHandler(Format(template))
    return get_chat_completion_handler(str(name))


class MTMDChatHandler:
    """Names a vision model's projector. `Llama(chat_handler=...)` loads it with the model."""

    FALLBACK: ClassVar[Format] = Format(None)
    """The format for a model whose file has no template."""

    def __init__(
        self, clip_model_path: str | os.PathLike[str], verbose: bool = True, use_gpu: bool = True
    ) -> None:
        if not os.path.exists(clip_model_path):
            raise ValueError(f"Clip model path does not exist: {clip_model_path}")
        self.clip_model_path, self.verbose = clip_model_path, verbose

    @classmethod
    def from_pretrained(
        cls, repo_id: str, filename: str | None, verbose: bool = True, **where: Any
    ) -> Self:
        return cls(fetch_file(repo_id, filename, fetch_projector, **where), verbose)

    def __call__(self, *, llama: Any, **arguments: Any) -> Json | Iterator[Json]:
        runtime = runtime_of(llama)
        if getattr(runtime.settings.chat_handler, "clip_model_path", None) != self.clip_model_path:
            raise ValueError(
                "a projector is loaded with its model, so give this chat_handler to Llama() itself"
            )
        return chat(
            llama, Format(None) if runtime.model.chat_template else self.FALLBACK, arguments
        )


class Llava15ChatHandler(MTMDChatHandler):
    FALLBACK = LLAVA


class MoondreamChatHandler(Llava15ChatHandler):
    FALLBACK = MOONDREAM


class Llama3VisionAlphaChatHandler(Llava15ChatHandler):
    FALLBACK = FORMATS["llama-3"]


class Qwen25VLChatHandler(Llava15ChatHandler):
    FALLBACK = FORMATS["qwen"]


Gemma4ChatHandler = MTMDChatHandler
Llava16ChatHandler = Llava15ChatHandler
Llama3VisionAlpha = Llama3VisionAlphaChatHandler
MiniCPMv26ChatHandler = NanoLlavaChatHandler = Qwen25VLChatHandler
