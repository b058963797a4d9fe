"""Finding stop strings in text as it is generated."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

_Decoder = codecs.getincrementaldecoder("utf-8")


class _Search:
    """Looks for stop strings in a growing text, by bisecting sorted lists of them.

    That takes two bisections for each character, on average, and nothing to build but the lists.
    """

    def __init__(self, ordered: list[str], wanted: Iterable[str], tail: str = "") -> None:
        self.tail = tail
        """The text from where a stop was found, or from where one of `ordered` may yet start."""
        self.found = False
        self._visible = bytearray([True]) * len(tail)  # for each character of the tail
        self._ordered = ordered
        self.look_for(wanted)

    def look_for(self, wanted: Iterable[str]) -> None:
        self._wanted = tuple(wanted)
        # No entry starts with another, so the one that a text starts with sorts just before it.
        self._backwards: list[str] = []
        for stop in sorted(stop[::-1] for stop in self._wanted):
            if not self._backwards or not stop.startswith(self._backwards[-1]):
                self._backwards.append(stop)

    @property
    def n_visible(self) -> int:
        return self._visible.count(True)

    def add(self, more: str, visible: bool = True) -> None:
        text = self.tail + more
        backwards = text[::-1]
        ends = [len(text) - cut for cut in range(len(more)) if self._ends_one(backwards[cut:])]
        if ends:
            self.found = True
            start = min(
                end - len(stop)
                for end in ends
                for stop in self._wanted
                if text.endswith(stop, 0, end)
            )
        else:
            start = next(at for at in range(len(text) + 1) if self._starts_one(text[at:]))
        self.tail = text[start:]
        self._visible += bytes([visible]) * len(more)
        del self._visible[:start]

    def _ends_one(self, backwards: str) -> bool:
        at = bisect_right(self._backwards, backwards)
        return at > 0 and backwards.startswith(self._backwards[at - 1])

    def _starts_one(self, text: str) -> bool:
        at = bisect_left(self._ordered, text)
        return at < len(self._ordered) and self._ordered[at].startswith(text)


class StopFilter:
    """Holds back part of a character, and text that may yet turn out to start a stop string.

    Stops are looked for in the text as it is shown. Those that spell a control token are also
    looked for in a second reading, in which the control tokens that they spell are written out.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self.last_bytes = bytes({stop.encode()[-1] for stop in stops})
        """Only a token with one of these can complete a stop string."""
        self.ends_in_space = any(stop[-1].isspace() for stop in stops)
        """Whether some stop string does."""
        self._stops = sorted(stops)
        self._searches = [_Search(self._stops, stops)]
        self._is_spelled: dict[str, bool] = {}  # for each control token so far
        self._spelling_stops: set[str] = set()
        self._decode = _Decoder("replace").decode
        self._held = ""

    def would_stop(self, text: str) -> bool:
        """Whether pushing this text would complete a stop string."""
        return any(stop in self._held + text for stop in self._stops)

    def push(self, data: bytes, final: bool = False) -> str:
        """The text that can now be released."""
        if self.stopped:
            return ""
        text = self._decode(data, final)
        if not self._stops:
            return text
        self._held += text
        for search in self._searches:
            search.add(text)
        return self._release(final)

    def push_control(self, spelling: str, ends_text: bool = False) -> str:
        """Like `push`, for a token that adds nothing to the text."""
        if self.stopped or not self.is_spelled(spelling, ends_text):
            return ""
        self._searches[1].add(spelling, visible=False)
        return self._release(final=False)

    def is_spelled(self, spelling: str, ends_text: bool) -> bool:
        """Whether a stop string spells this control token. If so, it is looked for from now on."""
        if spelling not in self._is_spelled:
            stops = {stop for stop in self._stops if spelling and spelling in stop}
            if ends_text:
                stops.discard(spelling)  # it asks for what happens anyway
            self._is_spelled[spelling] = bool(stops)
            if not stops <= self._spelling_stops:
                self._spelling_stops |= stops
                if len(self._searches) == 1:
                    self._searches.append(_Search(self._stops, (), self._held))
                self._searches[1].look_for(self._spelling_stops)
        return self._is_spelled[spelling]

    def _release(self, final: bool) -> str:
        found = [search for search in self._searches if search.found]
        self.stopped = bool(found)
        holding = found if found or final else self._searches
        safe = len(self._held) - max((search.n_visible for search in holding), default=0)
        text, self._held = self._held[:safe], self._held[safe:]
        return text
