"""Turning `reasoning_effort` into the variables that one template reads.

Templates have a switch, a level, both or neither, and each family has its own names:

    template    "none"                         "xhigh"
    Qwen3       enable_thinking=False          enable_thinking=True
    gpt-oss     reasoning_effort="low"         reasoning_effort="high"
    Kimi K3     thinking=False                 thinking=True, thinking_effort="high"
    SmolLM2     nothing                        nothing

Where no variable turns reasoning off, "none" still holds, as a reasoning budget of no tokens.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pyllama.chat.options import EFFORTS
from pyllama.chat.render.sandbox import CompiledTemplate

Variables = Mapping[str, Any]

# For each switch, the values that turn reasoning off and on.
_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "disable_reasoning": (True, False),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
}
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# A template that prints any level into its prompt was trained on these, though it names none.
_USUAL_LEVELS = ("low", "medium", "high")
_RANKS = {"no_think": 0} | {effort: rank for rank, effort in enumerate(EFFORTS)}


def effort_variables(
    template: CompiledTemplate, sample_prompt: Callable[[Variables], str]
) -> dict[str, Variables]:
    """The variables for each effort. `sample_prompt` gives "" where the template refuses them."""
    switches = {
        name: (off, on)
        for name, (off, on) in _SWITCHES.items()
        if name in template.variables
        and "" != sample_prompt({name: off}) != sample_prompt({name: on}) != ""
    }
    by_effort = {
        effort: {name: values[effort != "none"] for name, values in switches.items()}
        for effort in EFFORTS
    }
    named = [level for level in _RANKS if level in _USUAL_LEVELS or level in template.keys]
    for name in template.variables.intersection(_LEVEL_VARIABLES):
        levels = [level for level in named if sample_prompt(by_effort["high"] | {name: level})]
        for effort, variables in by_effort.items():
            # A little reasoning must not be rounded down to none.
            if fitting := [level for level in levels if _RANKS[level] or effort == "none"]:
                variables[name] = min(fitting, key=lambda each: abs(_RANKS[each] - _RANKS[effort]))
    return dict(by_effort)
