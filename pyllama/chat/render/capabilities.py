"""What a template accepts."""

from dataclasses import dataclass
from typing import Literal

ReasoningForm = str
"""The key of a message that holds reasoning, or one of the two below."""
THINKING_PART, THOUGHTS_BLOCK = "a thinking part", "a thoughts block"


@dataclass(frozen=True)
class Capabilities:
    """The defaults leave messages as they are."""

    chats: bool = False
    """It shows a user's text. If not, nothing else could be found out."""
    needs_tool_list: bool = False
    """No tools are [], and not None."""
    reads_parts: frozenset[str] = frozenset()
    """The roles whose content may be a list of parts."""
    needs_parts: frozenset[str] = frozenset()
    reasoning: ReasoningForm = "reasoning_content"
    needs_reasoning: bool = False
    reasoning_tags: tuple[str, str] | None = None
    """What it writes around a message's reasoning. None if it shows no reasoning."""
    opens_reasoning: bool = False
    """Its prompt ends with the tag that opens reasoning, so a reply has only the closing one."""

    system: bool = True
    later_system: bool = True
    developer: bool = False
    """It knows that role, as something other than system."""
    repeats_roles: bool = True
    assistant_first: bool = True
    user_after_result: bool = True
    empty_reply: str = ""

    shows_tools: bool = False
    writes_calls: bool = False
    """Calls, their arguments and their results."""
    shows_results: bool = False
    """It has a place for a tool's result, even if it writes no calls."""
    results_as_user: bool = False
    """It writes a result just as it writes a user's message."""
    parallel_calls: bool = True
    arguments: Literal["dict", "text", "either"] = "dict"
    ids: Literal["any", "nine characters", "name and index"] = "any"
    null_beside_calls: bool = False
    """With empty text beside calls, it writes no calls, or an empty block as well."""
    text_beside_calls: Literal["shown", "as reasoning", "inserted", "own message"] = "shown"
    call_opening: str = ""
    """What it writes in a reply before the first call's name. Inserted text precedes it."""
