"""Reading generated tokens as text."""

from pyllama.core.model.model import Model
from pyllama.generation.stops import StopFilter


class Detokenizer:
    """Turns tokens into whole characters, up to the first stop string."""

    def __init__(self, model: Model, stops: tuple[str, ...], starts_text: bool = False) -> None:
        self.filter = StopFilter(stops)
        self._model, self._pieces = model, model.pieces
        self._starts_text = starts_text  # and so the space that begins its first word is not shown
        self._endings = model.special_tokens.endings

    def push(self, token: int) -> str:
        """The text that can now be shown. A control token adds none, but a stop may spell it."""
        ends_text = token in self._endings
        if not ends_text and (piece := self._pieces[token]):
            if self._starts_text:
                piece, self._starts_text = piece.removeprefix(b" "), False
            return self.filter.push(piece)
        if self.filter.last_bytes and (spelling := self._model.detokenize([token], special=True)):
            return self.filter.push_control(spelling, ends_text)
        return ""

    def finish(self) -> str:
        """The text that was still held back."""
        return self.filter.push(b"", final=True)
