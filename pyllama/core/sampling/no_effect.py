"""Finds the sampling settings that other settings leave without effect.

There are two rules, and both follow from the table of stages in docs/settings.md:

- A setting that tunes a stage has no effect while that stage is off. `Sampling(dry_base=3)` gives
  `(["dry_base"], "without dry_multiplier")`.
- A stage that chooses the token skips the stages after it. `Sampling(mirostat=2, top_k=5)` gives
  `(["top_k"], "with mirostat, which chooses the token by itself")`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

# For the setting that switches a stage on, the settings that tune the stage.
_TUNED_BY = {
    "repeat_penalty": ("penalty_last_n",),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_last_n", "dry_breakers"),
    "mirostat": ("mirostat_tau", "mirostat_eta"),
    "xtc_probability": ("xtc_threshold",),
    "temperature_range": ("temperature_exponent",),
    "adaptive_target": ("adaptive_decay",),
}
_TRUNCATION = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p")
_LATER_STAGES = ("xtc_probability", "infill", "temperature_range", "adaptive_target")
# The value that switches a stage off, where that is not the default.
_OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "penalty_last_n": 0, "dry_last_n": 0}


def without_effect(
    values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Iterator[tuple[list[str], str]]:
    """Groups of settings that have no effect, each with the reason. No setting is in two groups.

    A setting at its default, or switched off, asks for nothing and so is never reported.
    """
    asked = {
        name
        for name, default in defaults.items()
        if values[name] not in (default, _OFF.get(name, default))
    }
    for names, reason in _rules_that_apply(values, asked):
        if unused := [name for name in names if name in asked]:
            yield unused, reason
            asked.difference_update(unused)


def _rules_that_apply(
    values: Mapping[str, Any], asked: set[str]
) -> list[tuple[tuple[str, ...], str]]:
    rules: list[tuple[tuple[str, ...], str]] = []
    if values["temperature"] == 0:
        # Clients often send top_p or a seed as well. That is harmless, so it is not reported.
        reason = "with temperature=0, which takes the best token"
        rules.append((("mirostat", *_LATER_STAGES), reason))
    elif values["mirostat"]:
        reason = "with mirostat, which chooses the token by itself"
        rules.append(((*_TRUNCATION, *_LATER_STAGES), reason))
    for switch, window in (("repeat_penalty", "penalty_last_n"), ("dry_multiplier", "dry_last_n")):
        if values[window] == 0:
            rules.append(((switch,), f"with {window}=0"))
    return rules + [(names, f"without {on}") for on, names in _TUNED_BY.items() if on not in asked]
