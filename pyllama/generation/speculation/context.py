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

CHUNK = 128  # the most tokens read in one step, which other streams and a cancel wait for
_MOST_CELLS = 4096
_INHERITED = ("n_threads", "n_threads_batch", "parallel_gpu")


@dataclass(eq=False)
class Slot:
    """A sequence of the context. It follows a text's first token, and those from `start` on."""

    seq: int
    text: list[int] = field(default_factory=list)
    """A completion's own list of tokens, which grows."""
    start: int = 1


class DraftContext:
    def __init__(self, model: Model, n_ctx: int, slots: int, settings: Mapping[str, Any]) -> None:
        params = {name: settings[name] for name in _INHERITED if name in settings}
        try:
            self.context = Context(model, min(n_ctx, _MOST_CELLS), slots, n_ubatch=CHUNK, **params)
        except ValueError as error:
            raise ValueError(f"the draft model cannot serve: {error}") from None
        if not self.context.can_generate:
            self.context.close()
            raise ValueError("the draft model must be one that generates text, with no encoder")
        self.window = min(self.context.max_length, model.n_ctx_train or _MOST_CELLS)
        """The most tokens of one text that it holds."""
        self._n_vocab = model.n_vocab
        self._slots = [Slot(seq) for seq in range(slots)]  # the least recently used first

    def slot_of(self, text: list[int]) -> Slot | None:
        slot = next((each for each in self._slots if each.text is text), None)
        if slot:
            self._slots.remove(slot)
            self._slots.append(slot)
        return slot

    def assign(self, text: list[int]) -> tuple[Slot, int]:
        """A slot that starts from the most similar text, and how many tokens those two share."""
        shared = {slot: common_prefix(slot.text, text) for slot in self._slots}
        source, slot = max(shared, key=shared.__getitem__), self._slots[0]
        if source is not slot:
            self.context.memory.copy(source.seq, slot.seq)
        slot.text, slot.start = text, source.start if source.start < shared[source] else 1
        self.slot_of(text)
        return slot, shared[source]

    def unread(self, slot: Slot) -> list[int]:
        """Drop what the slot holds beyond its text, and give the rest: at least the last token."""
        memory, tokens = self.context.memory, slot.text[:1] + slot.text[slot.start :]
        if min(tokens) < 0 or max(tokens) >= self._n_vocab:  # a picture, or the other's padding
            tokens = [token if 0 <= token < self._n_vocab else 0 for token in tokens]
        memory.remove(slot.seq, common_prefix(memory.tokens(slot.seq), tokens[:-1]))
        cached = memory.cached(slot.seq)
        memory.remove(slot.seq, cached)
        return tokens[cached:]

    def make_room(self, slot: Slot, count: int) -> None:
        memory = self.context.memory
        for other in self._slots:
            if sum(memory.length(each.seq) for each in self._slots) + count <= self.context.n_ctx:
                break
            if other is not slot:
                memory.remove(other.seq)

    def guess(self, slot: Slot, tokens: list[int], abort: Abort) -> tuple[int, float]:
        """Read the tokens, and give the likeliest next one with its probability."""
        batch = Batch(len(tokens))
        batch.add(tokens, seq=slot.seq)
        self.context.decode(batch, abort)
        logits = self.context.logits()
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise FloatingPointError("its logits are not finite")
        return token, 1 / float(np.exp(logits - logits[token]).sum())
