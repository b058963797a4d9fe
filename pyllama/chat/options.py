"""A chat and its options, as one value. Importing this module does not import Jinja."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, TypedDict

from pyllama._support.checks import choice, flag, integer

Messages: TypeAlias = Sequence[Any]
"""Dicts in OpenAI's shapes, or the openai package's objects."""
Tools: TypeAlias = Sequence[Any]
ToolChoice: TypeAlias = str | Mapping[str, Any]
ResponseFormat: TypeAlias = Mapping[str, Any] | type

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Chat:
    """The messages of a chat, and the options that shape its prompt and its reply."""

    messages: Messages
    _: KW_ONLY
    tools: Tools | None = None
    """The functions that the model may call."""
    tool_choice: ToolChoice = "auto"
    """`"auto"`, `"none"`, `"required"`, or one function by name."""
    parallel_tool_calls: bool = True
    """Whether one reply may make several calls."""
    response_format: ResponseFormat | None = None
    """A JSON schema or a Pydantic class that the answer must fit."""
    continue_final_message: bool = False
    """Go on with the last message, and do not start a new one."""
    template: str | None = None
    """The text of a Jinja template, to use in place of the model's."""
    template_variables: Mapping[str, Any] | None = None
    """More variables for the chat template, such as `enable_thinking`."""
    drop_oldest: bool = False
    """Leave out the oldest turns of a chat that is too long, and do not refuse it."""
    reasoning_effort: str | None = None
    """How hard a model that reasons should think: one of `EFFORTS`. `"none"` turns it off."""
    reasoning_budget: int | None = None
    """The most tokens of reasoning. After them it is closed, and the answer follows."""

    def __post_init__(self) -> None:
        for name in ("parallel_tool_calls", "continue_final_message", "drop_oldest"):
            flag(name, getattr(self, name))
        if self.reasoning_effort is not None:
            choice("reasoning_effort", self.reasoning_effort, EFFORTS)
        if self.reasoning_budget is not None:
            integer("reasoning_budget", self.reasoning_budget, 0, 2**63)

    @property
    def skips_reasoning(self) -> bool:
        return self.reasoning_effort == "none" or self.reasoning_budget == 0


class ChatOptions(TypedDict, total=False):
    """The options of `Chat`, so that a type checker can check `chat(messages, **options)`."""

    tools: Tools | None
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    response_format: ResponseFormat | None
    continue_final_message: bool
    template: str | None
    template_variables: Mapping[str, Any] | None
    drop_oldest: bool
    reasoning_effort: str | None
    reasoning_budget: int | None
