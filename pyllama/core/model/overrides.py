"""`kv_overrides`: metadata that stands in for the file's own."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from pyllama._support.checks import integer, number
from pyllama._support.no_effect import warn_no_effect
from pyllama.raw import ffi, lib

Overrides: TypeAlias = Mapping[str, bool | int | float | str]

_LONGEST = 127  # the bytes that llama.cpp has room for in a key, and in a string value
# pyllama reads these keys itself. They never go to llama.cpp, so their values may be longer.
_READ_BY_PYLLAMA = ("tokenizer.chat_template", "general.sampling.")


def checked_overrides(given: object) -> Overrides:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError('kv_overrides must be a dict like {"tokenizer.ggml.add_bos_token": False}')
    for key, value in given.items():
        _check_text("a key of kv_overrides", key)
        if not key:
            raise ValueError("a key of kv_overrides is empty")
        if isinstance(value, str):
            _check_text(f"kv_overrides[{key!r}]", value, key.startswith(_READ_BY_PYLLAMA))
        elif isinstance(value, float):
            number(f"kv_overrides[{key!r}]", value, -3e38, 3e38)
        elif isinstance(value, int):  # llama.cpp would silently cut it to 32 bits
            integer(f"kv_overrides[{key!r}]", int(value), -(2**31), 2**32 - 1)
        else:
            raise TypeError(
                f"kv_overrides[{key!r}] must be a bool, int, float or str, not {value!r:.80}"
            )
    return dict(sorted(given.items()))


def _check_text(name: str, text: object, any_length: bool = False) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {text!r:.80}")
    if "\0" in text or (len(text.encode()) > _LONGEST and not any_length):
        raise ValueError(f"{name} may have up to {_LONGEST} bytes and no NUL, unlike {text!r:.80}")


def native_overrides(overrides: Overrides) -> Any:
    """The overrides as llama.cpp takes them: an array that ends with an empty key."""
    own = {key: value for key, value in overrides.items() if not key.startswith(_READ_BY_PYLLAMA)}
    if not own:
        return ffi.NULL
    entries: Any = ffi.new("struct llama_model_kv_override[]", len(own) + 1)
    for entry, (key, value) in zip(entries, own.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, bool):
            entry.tag, entry.val_bool = lib.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        elif isinstance(value, int):
            entry.tag, entry.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
        elif isinstance(value, float):
            entry.tag, entry.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            entry.tag, entry.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
    return entries


def applied_overrides(overrides: Overrides, log: str) -> dict[str, str]:
    """The overrides that took effect, with their values as text, like the rest of the metadata.

    llama.cpp ignores an override that has the wrong type or an unknown key. Its `log` of the load
    is the only place where it says which overrides it used.
    """
    if wrong := re.search(r"override type for key '(.*)', expected (\w+)", log):
        key, kind = wrong.groups()
        raise TypeError(f"kv_overrides[{key!r}] must be of the type {kind}, not {overrides[key]!r}")
    used = {}
    for key, value in overrides.items():
        if key.startswith(_READ_BY_PYLLAMA) or f"'{key}' =" in log:
            used[key] = str(value).lower() if isinstance(value, bool) else str(value)
        else:
            warn_no_effect(
                f"kv_overrides[{key!r}]", "here: llama.cpp reads no such key for this model"
            )
    return used
