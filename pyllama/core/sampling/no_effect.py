"""Finds the sampling settings that other settings leave without effect."""

from collections.abc import Iterator, Mapping
from typing import Any

_TUNING = {
    "repeat_penalty": ("penalty_last_n",),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_last_n", "dry_breakers"),
    "mirostat": ("mirostat_tau", "mirostat_eta"),
    "xtc_probability": ("xtc_threshold",),
    "temperature_range": ("temperature_exponent",),
    "adaptive_target": ("adaptive_decay",),
}
_CUTS = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p")
_RESHAPING = ("xtc_probability", "infill", "temperature_range", "adaptive_target")
_OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "penalty_last_n": 0, "dry_last_n": 0}
_HIGHEST_XTC_THRESHOLD = 0.5  # XTC acts only when two tokens are above it


def without_effect(
    values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Iterator[tuple[list[str], str]]:
    """For each cause, the settings and the reason. A default, or "off", asks for nothing."""
    asked = {
        name
        for name, default in defaults.items()
        if values[name] not in (default, _OFF.get(name, default))
    }
    for names, reason in _causes(values, asked):
        if idle := [name for name in names if name in asked]:
            yield idle, reason
            asked.difference_update(idle)


def _causes(values: Mapping[str, Any], asked: set[str]) -> list[tuple[tuple[str, ...], str]]:
    causes: list[tuple[tuple[str, ...], str]] = []
    if values["temperature"] == 0:  # a cut or a seed is no mistake here: the best token is kept
        causes.append((("mirostat", *_RESHAPING), "with temperature=0, which takes the best token"))
    elif values["mirostat"]:
        causes.append(((*_CUTS, *_RESHAPING), "with mirostat, which chooses the token by itself"))
    if values["penalty_last_n"] == 0:
        causes.append((("repeat_penalty",), "with penalty_last_n=0"))
    if values["dry_last_n"] <= values["dry_allowed_length"]:
        causes.append((("dry_multiplier",), "unless dry_last_n is above dry_allowed_length"))
    if values["xtc_threshold"] > _HIGHEST_XTC_THRESHOLD:
        causes.append((("xtc_probability",), f"with xtc_threshold above {_HIGHEST_XTC_THRESHOLD}"))
    causes += ((names, f"without {main}") for main, names in _TUNING.items() if main not in asked)
    return causes
