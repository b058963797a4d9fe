"""The protocols that generate text. The server and batch files both go by this table."""

from pyllama.protocols.bodies import GenerationBody
from pyllama.protocols.json_text import read_json
from pyllama.protocols.openai_chat import ChatBody
from pyllama.protocols.openai_completions import CompletionBody

ENDPOINTS: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


def conversation_of(body: bytes) -> str | None:
    """The conversation that a body names, for a router that has no model to translate it with."""
    try:
        name = read_json(body)["prompt_cache_key"]
    except (ValueError, LookupError, TypeError):
        return None  # it names none, or whoever answers it will say what is wrong with it
    return name if isinstance(name, str) else None
