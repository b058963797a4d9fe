"""Finding stop strings in text as it is generated.

Text that has been shown cannot be taken back. So any end of the text that could be the start of a
stop string is held back, until later tokens decide the matter:

    >>> stops = StopFilter(("END",))
    >>> stops.push(b"the E")  # "E" may be the start of "END"
    'the '
    >>> stops.push(b"ND"), stops.stopped
    ('', True)

Had b"AR" come in place of b"ND", that `push` would have returned "EAR".

A control token adds nothing to the text, and yet a stop string may spell it out:

    >>> stops = StopFilter(("<|im_start|>user",))
    >>> stops.push(b"Bye."), stops.push_control("<|im_start|>"), stops.push(b"user"), stops.stopped
    ('Bye.', '', '', True)
"""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

_Decoder = codecs.getincrementaldecoder("utf-8")


class _Search:
    """Looks for stop strings in a growing text, by bisecting sorted lists of them.

    That takes two bisections for each character on average, and needs no automaton to be built.

    Only the `wanted` stops count as found. But `look_for` can make more of them wanted later, so
    the tail keeps whatever may be the start of any stop in `all_stops`, which must be sorted.
    """

    def __init__(self, all_stops: list[str], wanted: Iterable[str], tail: str = "") -> None:
        self.tail = tail
        """The end of the text, from where a stop was found or from where one may yet start."""
        self.found = False
        # For each character of the tail, whether it is text and not a control token's spelling.
        self._visible = bytearray([True]) * len(tail)
        self._all_stops = all_stops
        self.look_for(wanted)

    def look_for(self, wanted: Iterable[str]) -> None:
        self._wanted = tuple(wanted)
        # A text ends with a stop if the reversed text starts with the reversed stop. A reversed
        # stop that starts with another adds no matches, and is left out. Of those that remain, a
        # text can start only with the one that sorts just before it, which one bisection finds.
        self._backwards: list[str] = []
        for stop in sorted(stop[::-1] for stop in self._wanted):
            if not self._backwards or not stop.startswith(self._backwards[-1]):
                self._backwards.append(stop)

    @property
    def n_visible(self) -> int:
        """How many characters of real text the tail has, all of which must be held back."""
        return self._visible.count(True)

    def add(self, more: str, visible: bool = True) -> None:
        text = self.tail + more
        backwards = text[::-1]
        ends = [
            len(text) - cut
            for cut in range(len(more))
            if self._starts_with_reversed_stop(backwards[cut:])
        ]
        if ends:
            self.found = True
            start = min(
                end - len(stop)
                for end in ends
                for stop in self._wanted
                if text.endswith(stop, 0, end)
            )
        else:
            start = next(at for at in range(len(text) + 1) if self._is_start_of_stop(text[at:]))
        self.tail = text[start:]
        self._visible += bytes([visible]) * len(more)
        del self._visible[:start]

    def _starts_with_reversed_stop(self, backwards: str) -> bool:
        at = bisect_right(self._backwards, backwards)
        return at > 0 and backwards.startswith(self._backwards[at - 1])

    def _is_start_of_stop(self, text: str) -> bool:
        at = bisect_left(self._all_stops, text)
        return at < len(self._all_stops) and self._all_stops[at].startswith(text)


class StopFilter:
    """Decodes UTF-8, and holds back an unfinished character or the possible start of a stop.

    The first search looks for every stop in the text as it is shown. A second search begins when a
    control token comes that some stop spells out. It sees such tokens as their spelling, and looks
    for only the stops that spell them.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self.last_bytes = bytes({stop.encode()[-1] for stop in stops})
        """The last byte of each stop. Only a token with one of these can complete a stop."""
        self.some_end_in_space = any(stop[-1].isspace() for stop in stops)
        self._stops = sorted(stops)
        self._searches = [_Search(self._stops, stops)]
        self._is_spelled: dict[str, bool] = {}  # the answer for each control token seen so far
        self._spelling_stops: set[str] = set()  # the stops that spell any of those tokens
        self._decode = _Decoder("replace").decode
        self._held = ""

    @property
    def found(self) -> str | None:
        """The stop string at which the text ended."""
        tails = [search.tail for search in self._searches if search.found]
        return next((stop for tail in tails for stop in self._stops if tail.startswith(stop)), None)

    def would_stop(self, text: str) -> bool:
        """Whether pushing this text would complete a stop string."""
        return any(stop in self._held + text for stop in self._stops)

    def push(self, data: bytes, final: bool = False) -> str:
        """Take a token's bytes, and return the text that can now be shown."""
        if self.stopped:
            return ""
        text = self._decode(data, final)
        if not self._stops:
            return text
        self._held += text
        for search in self._searches:
            search.add(text)
        return self._release(final)

    def interrupt(self) -> str:
        """Return what is held back, since something comes that no stop string can span."""
        if self.stopped:
            return ""
        text = self._release(final=True)
        self._searches = [_Search(self._stops, self._stops)]
        self._is_spelled, self._spelling_stops = {}, set()
        return text

    def push_control(self, spelling: str, is_end: bool = False) -> str:
        """Like `push`, for a control token. `is_end` marks an end-of-generation token."""
        if self.stopped or not self.is_spelled(spelling, is_end):
            return ""
        self._searches[1].add(spelling, visible=False)
        return self._release(final=False)

    def is_spelled(self, spelling: str, is_end: bool) -> bool:
        """Whether a stop string spells this control token. If so, it is looked for from now on."""
        if spelling not in self._is_spelled:
            stops = {stop for stop in self._stops if spelling and spelling in stop}
            if is_end:
                # This token ends the completion anyway, and the reason should stay "eos".
                stops.discard(spelling)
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
        # A stop that was found cuts the text where it starts. With none found, every search holds
        # back its tail, unless the text has ended and no tail can grow into a stop.
        holding = found if found or final else self._searches
        safe = len(self._held) - max((search.n_visible for search in holding), default=0)
        text, self._held = self._held[:safe], self._held[safe:]
        return text
