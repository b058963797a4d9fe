"""The names that programs annotate messages and results with. Each is `dict[str, Any]`.

In llama-cpp-python they are `TypedDict`s, which at run time make plain dicts too.
"""

from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

_ENDINGS = {
    "": "Embedding EmbeddingData EmbeddingUsage",
    "Create": """
        ChatCompletionResponse ChatCompletionStreamResponse CompletionResponse
        CompletionStreamResponse EmbeddingResponse""",
    "Completion": "Choice Chunk Logprobs Usage",
    "ChatCompletion": """
        Choice Chunk ChunkChoice ChunkDelta ChunkDeltaEmpty Function FunctionCall
        FunctionCallOption FunctionParameters Functions LogprobToken Logprobs Message
        MessageToolCall MessageToolCallChunk MessageToolCallChunkFunction MessageToolCallFunction
        NamedToolChoice NamedToolChoiceFunction Tool ToolFunction TopLogprobToken""",
    "ChatCompletionRequest": """
        AssistantMessage AssistantMessageFunctionCall FunctionCallOption FunctionMessage Message
        MessageContentPart MessageContentPartImage MessageContentPartImageImageUrl
        MessageContentPartText ResponseFormat SystemMessage ToolMessage UserMessage""",
    "ChatCompletionResponse": "Choice Function FunctionCall Message",
    "ChatCompletionStreamResponse": "Choice Delta DeltaEmpty DeltaFunctionCall",
}
_DICTS = [start + ending for start, endings in _ENDINGS.items() for ending in endings.split()]
_TYPES: dict[str, Any] = {
    **dict.fromkeys(
        [*_DICTS, "Completion", "ChatCompletion", "ChatCompletionStreamResponse"], Json
    ),
    "ChatCompletionMessageToolCalls": list[Json],
    "ChatCompletionRequestFunctionCall": str | Json,
    "ChatCompletionToolChoiceOption": str | Json,
    "JsonType": Any,
}

__all__ = list(_TYPES)


def __getattr__(name: str) -> Any:
    if name not in _TYPES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _TYPES[name]
