"""What to do with a field of a request that pyllama does not know.

Clients add labels and hints of their own, and whoever runs an agent cannot edit its requests. So
such a field is ignored, unless it looks like a misspelling of one that would change the answer.
"""

import difflib
import itertools
from collections.abc import Collection, Iterable

from pyllama._support.logs import logger

_LONGEST_NAME = 80
_MOST_LOGGED = 1024  # or a client could fill the log and our memory with new names

_log = logger.getChild("requests")
_logged: set[str] = set()


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The known name that was probably meant, as "max_tokens" for "maxTokens" or "max_token"."""
    by_letters = {_letters(each): each for each in known}
    found = difflib.get_close_matches(_letters(name[:_LONGEST_NAME]), by_letters, 1, cutoff=0.85)
    return by_letters[found[0]] if found else None


def check_names(where: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise a `ValueError` for a near miss among the names, and log the other unknown ones."""
    for name in itertools.islice((each for each in given if each not in known), _MOST_LOGGED):
        if meant := near_miss(name, known):
            raise ValueError(f"{where} has {name!r:.{_LONGEST_NAME}}; did you mean {meant!r}?")
        log_ignored("the field", name)


def log_ignored(kind: str, name: object) -> None:
    """Log that this was ignored, the first time. `kind` is a phrase such as "the field"."""
    what = f"{kind} {name!r:.{_LONGEST_NAME}}"
    if what not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(what)
        _log.warning("ignoring %s, now and in later requests", what)


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
