"""From the bytes of tokens to text that is safe to show."""

import codecs
from collections.abc import Iterable

MAX_STOPS = 1024
MAX_STOP_LENGTH = 4096

_Decoder = codecs.getincrementaldecoder("utf-8")


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(stop, str):
        stop = [stop]
    if stop is not None and not isinstance(stop, list | tuple | set | frozenset):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r:.80}")
    stops = tuple(stop or ())
    if len(stops) > MAX_STOPS:
        raise ValueError(f"{len(stops)} stop strings are past the limit of {MAX_STOPS}")
    for each in stops:
        if not isinstance(each, str):
            raise TypeError(f"each stop must be a string, not {each!r:.80}")
        if not 1 <= len(each) <= MAX_STOP_LENGTH:
            raise ValueError(
                f"a stop string has 1 to {MAX_STOP_LENGTH} characters, not {len(each)}"
            )
    return stops


class TextFilter:
    """Holds back part of a character, and text that may yet turn out to start a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self.last_bytes = bytes({stop.encode()[-1] for stop in stops})
        """Only a token with one of these can complete a stop string."""
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._decode = _Decoder("replace").decode
        self._held = ""

    def push(self, data: bytes, final: bool = False) -> str:
        """The text that can now be released."""
        if self.stopped:
            return ""
        text = self._decode(data, final)
        if not self._stops:
            return text
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if final else self._possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _possible_start(self, text: str) -> int:
        for at, character in enumerate(text):
            if character in self._initials:
                tail = text[at:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return at
        return len(text)
