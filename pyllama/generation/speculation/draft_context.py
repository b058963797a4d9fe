"""The draft model's context, which all the completions of a session or an engine share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyllama._support.prefix import common_prefix
from pyllama.core.context.abort import Abort
from pyllama.core.context.batch import Batch
from pyllama.core.context.context import Context
from pyllama.core.model.model import Model

# The most tokens that the draft model prefills before one step. Every stream waits meanwhile.
CHUNK = 128
_MAX_CELLS = 4096
_INHERITED_SETTINGS = ("n_threads", "n_threads_batch", "parallel_gpu")


@dataclass(eq=False)
class Slot:
    """A sequence of the draft model's context, and the completion that it guesses for.

    The draft model may see only a part of a long text. That part is the slot's *view*: the first
    token, which is usually BOS, followed by `text[start:]`.
    """

    seq: int
    text: list[int] = field(default_factory=list)
    """The completion's own list of tokens, which grows. Its identity tells whose slot this is."""
    start: int = 1


class DraftContext:
    def __init__(self, model: Model, n_ctx: int, slots: int, settings: Mapping[str, Any]) -> None:
        params = {name: settings[name] for name in _INHERITED_SETTINGS if name in settings}
        try:
            self.context = Context(model, min(n_ctx, _MAX_CELLS), slots, n_ubatch=CHUNK, **params)
        except ValueError as error:
            raise ValueError(f"the draft model cannot serve: {error}") from None
        if not self.context.can_generate:
            self.context.close()
            raise ValueError("the draft model must be one that generates text, with no encoder")
        self.max_length = min(self.context.max_length, model.n_ctx_train or _MAX_CELLS)
        """The most tokens that one slot may have."""
        self._n_vocab = model.n_vocab
        self._slots = [Slot(seq) for seq in range(slots)]  # the least recently used first

    def slot_of(self, text: list[int]) -> Slot | None:
        """The slot that this very list has, if any. It becomes the most recently used."""
        slot = next((each for each in self._slots if each.text is text), None)
        if slot:
            self._slots.remove(slot)
            self._slots.append(slot)
        return slot

    def assign(self, text: list[int]) -> tuple[Slot, int]:
        """Give a new text the least recently used slot, with the cache of the most similar text.

        Returns the slot, and the length of the prefix that the two texts share.
        """
        shared = {slot: common_prefix(slot.text, text) for slot in self._slots}
        source, slot = max(shared, key=shared.__getitem__), self._slots[0]
        if source is not slot:
            self.context.memory.copy(source.seq, slot.seq)
        slot.text, slot.start = text, source.start if source.start < shared[source] else 1
        self.slot_of(text)
        return slot, shared[source]

    def pending(self, slot: Slot) -> list[int]:
        """Cut the slot's cache back to what matches its view, and return the rest of the view.

        That removes earlier guesses that were wrong. The last token is always among those
        returned, because guessing needs its logits.
        """
        memory, tokens = self.context.memory, slot.text[:1] + slot.text[slot.start :]
        # The draft model knows neither pictures nor the padding of a larger vocabulary.
        if min(tokens) < 0 or max(tokens) >= self._n_vocab:
            tokens = [token if 0 <= token < self._n_vocab else 0 for token in tokens]
        memory.remove(slot.seq, common_prefix(memory.tokens(slot.seq), tokens[:-1]))
        cached = memory.cached(slot.seq)  # a sliding window may have lost more by that cut
        memory.remove(slot.seq, cached)
        return tokens[cached:]

    def evict_for(self, slot: Slot, count: int) -> None:
        """Empty other slots, the least recently used first, until `count` more tokens fit."""
        memory = self.context.memory
        for other in self._slots:
            if sum(memory.length(each.seq) for each in self._slots) + count <= self.context.n_ctx:
                break
            if other is not slot:
                memory.remove(other.seq)

    def guess(self, slot: Slot, tokens: list[int], abort: Abort) -> tuple[int, float]:
        """Append the tokens to the slot. Return the likeliest next token and its probability."""
        batch = Batch(len(tokens))
        batch.add(tokens, seq=slot.seq)
        self.context.decode(batch, abort)
        logits = self.context.logits()
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise FloatingPointError("its logits are not finite")
        return token, 1 / float(np.exp(logits - logits[token]).sum())
