"""Counting a reply's reasoning, and closing it for the model, as when its budget is spent."""

from pyllama.chat.parse.parser import ReplyParser, Section

# A cut in the middle of a character or of a marker would leave a broken piece in the reasoning, so
# the model gets up to this many more tokens to finish it.
_GRACE = 8


class ReasoningBudget:
    """Follows the parser's section. With a `budget` of None it only counts."""

    def __init__(self, parser: ReplyParser, budget: int | None, closer: list[int]) -> None:
        self._parser, self._closer = parser, closer
        self._budget = budget if closer else None
        self._has_replaced_end = False
        self.spent = 0
        """How many tokens came inside the reasoning, with those of the marker that closes it."""

    def count_token(self) -> None:
        """Call this before the parser gets the token."""
        self.spent += self._parser.section is Section.REASONING

    def limit(self, wanted: int) -> int:
        """How many of the `wanted` tokens a step may sample, so as not to run past the budget."""
        if self._budget is None or self._parser.section in (Section.CONTENT, Section.CALLS):
            return wanted
        return min(wanted, max(self._budget - self.spent, 1))

    def in_place_of_end(self) -> list[int]:
        """The closer, the first time that the model ends its reply inside the reasoning.

        Such a reply would have no answer. With its reasoning closed, a model usually gives one.
        """
        if self._parser.section is not Section.REASONING or self._has_replaced_end:
            return []
        self._has_replaced_end = True
        return self._closer

    def due_tokens(self, is_mid_character: bool) -> list[int]:
        """The tokens that close the reasoning, if it is time to write them for the model."""
        if self._budget is None or self._parser.section is not Section.REASONING:
            return []
        grace = _GRACE if is_mid_character or self._parser.n_held else 0
        return self._closer if self.spent >= self._budget + grace else []
