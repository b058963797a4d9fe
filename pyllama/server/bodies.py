"""What the endpoints take. A field that is not listed here is refused.

pydantic makes an error object for each wrong item and each unknown key, which takes a thousand
times the memory of the body. So every list here is `Items`, which stops at the first wrong one,
or has `SkipValidation` and is checked where it is used.
"""

from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from pyllama.server.errors import ApiError
from pyllama.server.json_input import read_json

MAX_CHOICES = 128
"""Of one request: `n` times the number of prompts."""
MAX_INPUTS = 2048
MAX_TOP_LOGPROBS = 20

# These label a request, or tune another server's speed, and ask nothing of the answer.
HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
HARMLESS |= {"prompt_cache_retention", "prompt_cache_options", "cache_prompt", "id_slot"}
HARMLESS |= {"n_cache_reuse", "timings_per_token"}
_SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repetition_penalty": "repeat_penalty",
}

Object: TypeAlias = dict[str, Any]
Item = TypeVar("Item")
Items: TypeAlias = Annotated[list[Item], Field(fail_fast=True)]
Top: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = Field(None, description="Any name: the model that is served answers.")

    @classmethod
    def read(cls, data: bytes) -> Self:
        """It takes long for a large body, so call it off the event loop."""
        given = read_json(data)
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(cls._fields(given))
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest says best what is wrong.
            errors = error.errors(include_input=False)
            field = errors[0]["loc"][0]
            own = [each for each in errors if each["loc"][0] == field]
            message = max(own, key=lambda each: len(each["loc"]))["msg"]
            raise ApiError(400, f'"{field}": {message}', param=str(field)) from None

    @classmethod
    def _fields(cls, given: Object) -> Object:
        """Those that ask for something, each under its usual name."""
        known = {field.alias or name for name, field in cls.model_fields.items()}
        fields: Object = {}
        for spelling, value in given.items():
            if value is None or spelling in HARMLESS:
                continue
            name = _SYNONYMS.get(spelling, spelling)
            if name not in known:
                message = f'"{spelling:.80}" is not supported; leave it out'
                raise ApiError(400, message, "unsupported_parameter", spelling[:80])
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            if fields.setdefault(name, whole) is not whole and fields[name] != whole:
                raise ApiError(400, f'"{spelling}" differs from another spelling of it; keep one')
        return fields


class SamplingFields(BaseModel):
    """OpenAI's and llama.cpp's, each under the name of its `Sampling` setting."""

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    repeat_penalty: float | None = None
    penalty_last_n: int | None = Field(None, alias="repeat_last_n")
    temperature_range: float | None = Field(None, alias="dynatemp_range")
    temperature_exponent: float | None = Field(None, alias="dynatemp_exponent")
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_last_n: int | None = Field(None, alias="dry_penalty_last_n")
    dry_breakers: Items[str] | None = Field(None, alias="dry_sequence_breakers")
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None
    json_schema: Object | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(Body, SamplingFields):
    max_tokens: int | None = Field(None, ge=-2, description="A negative one is no limit.")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is a random one.")
    stop: str | Items[str] = []
    logit_bias: SkipValidation[dict[str, float | bool] | list[list[int | float | bool | str]]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = Field(None, description="The conversation's name in the store.")
    min_keep: Literal[0, 1] = 0


class ChatBody(GenerationBody):
    messages: Items[Object] = Field(min_length=1)
    tools: Items[Object] | None = None
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    response_format: Object | None = None
    logprobs: bool = False
    top_logprobs: Top | None = None
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    drop_oldest: bool = False
    modalities: Items[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str | int] | list[str | list[str | int]]]
    max_tokens: int = Field(16, ge=-2, description="A negative one is no limit.")
    suffix: str = ""
    echo: bool = False
    logprobs: Top | None = None
    best_of: Literal[1] = 1


class EmbeddingBody(Body):
    input: SkipValidation[str | list[str]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


class Document(BaseModel):
    text: str


class RerankBody(Body):
    query: str
    documents: Items[str | Document] = Field(min_length=1, max_length=MAX_INPUTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False
