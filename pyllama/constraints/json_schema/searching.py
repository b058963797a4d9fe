r"""Searching text for a schema's pattern, in bounded time.

llguidance runs every pattern that it can, so the check of a value agrees with the grammar, and
takes linear time. The others, such as `^(?!.*(.)\1)`, need backtracking. Those go to the `regex`
package, which unlike `re` can be given a time limit.
"""

import json
import time
from typing import Any

from pyllama._support.extras import needs_extra
from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema.parts import Schema, as_dict, quoted, refusal
from pyllama.constraints.json_schema.patterns import as_python_pattern, unrolled_length
from pyllama.constraints.trial import byte_matcher

MAX_SECONDS = 10  # of CPU time, for all that one `Searcher` does
MAX_UNROLLED_LENGTH = 20_000  # `regex` writes repetitions out, at about 300 bytes a character

_CHARACTERS_PER_UNIT = 10  # of `cost`'s size


class Searcher:
    """Compiles each pattern once. It belongs to one thread."""

    def __init__(self) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self._matchers: dict[str, Any] = {}
        self._backtrackers: dict[str, Any] = {}

    def search(self, pattern: str, text: str) -> bool:
        """Whether the pattern matches anywhere in the text. Past the time limit, `TimeoutError`."""
        if (seconds := self.deadline - time.thread_time()) <= 0:
            raise TimeoutError
        if pattern not in self._matchers:
            self._matchers[pattern] = _matcher(pattern)
        if not self._matchers[pattern].is_error():
            matcher = self._matchers[pattern].deep_copy()
            tokens = list(quoted(text).encode(errors="replace"))
            found = matcher.try_consume_tokens(tokens) == len(tokens)
            if not matcher.is_error():  # it may give up on a text
                return bool(found)
        if pattern not in self._backtrackers:
            self._backtrackers[pattern] = _backtracker(pattern)
        if self._backtrackers[pattern] is None:
            raise refusal("#", f"the pattern {pattern!r:.80} is not supported; simplify it")
        try:
            return bool(self._backtrackers[pattern].search(text, timeout=seconds, concurrent=True))
        except MemoryError:  # `regex` bounds its own stack
            raise TimeoutError from None

    def schemas_for_key(self, part: Schema, key: str) -> list[object]:
        """The schemas that the value of `key` must fit, in an object that `part` describes."""
        by_pattern = as_dict(part.get("patternProperties")).items()
        schemas = [schema for pattern, schema in by_pattern if self.search(pattern, key)]
        if key in as_dict(part.get("properties")):
            schemas.append(part["properties"][key])
        return schemas or [part.get("additionalProperties", True)]


@cached
def is_regular(pattern: str) -> bool:
    """Whether llguidance can run the pattern."""
    return not _matcher(pattern).is_error()


@cached
def can_be_searched(pattern: str) -> bool:
    return is_regular(pattern) or _backtracker(pattern) is not None


def is_well_formed(pattern: str) -> bool:
    """Whether a text is a pattern, as `"format": "regex"` asks."""
    return _backtracker(pattern) is not None


def backtracking_size(pattern: str) -> int:
    """The work of compiling the pattern for backtracking, if it needs that, in `cost`'s units."""
    if is_regular(pattern):
        return 0
    return min(unrolled_length(pattern), MAX_UNROLLED_LENGTH) // _CHARACTERS_PER_UNIT


def _matcher(pattern: str) -> Any:
    return byte_matcher(f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}")


def _backtracker(pattern: str) -> Any:
    """The pattern as `regex` compiles it, or None if it is malformed or too large."""
    with needs_extra("json", "A JSON schema"):
        import regex

    translated = as_python_pattern(pattern)
    if translated is None or unrolled_length(pattern) > MAX_UNROLLED_LENGTH:
        return None
    try:
        return regex.compile(translated, regex.VERSION0, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError):
        return None
