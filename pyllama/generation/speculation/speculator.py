"""The `speculate` argument of a session or an engine, and what it means for each request."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from pyllama._support.exit import exit_waits_for
from pyllama._support.no_effect import warn_no_effect
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import footprint_of
from pyllama.core.context.footprint import Footprint
from pyllama.core.context.growing import GrowingContext
from pyllama.core.model.model import Model
from pyllama.core.sampling.drafts import (
    MAX_DRAFT,
    MAX_DRAFTING_STREAMS,
    Drafts,
    Guess,
    enable_drafts,
    offer,
)
from pyllama.core.sampling.native import runs_in_python
from pyllama.core.sampling.sampler import Sampler
from pyllama.generation.speculation.draft_context import DraftContext
from pyllama.generation.speculation.draft_function import Drafter, FunctionProposer
from pyllama.generation.speculation.draft_model import DraftModel, DraftModelProposer

Speculate: TypeAlias = bool | Drafter | Model

_MAX_PADDING = 128  # the members of a family (Qwen, Gemma) pad one vocabulary to different sizes


class Proposer(Protocol):
    """One completion's source of guesses in Python."""

    def propose(self, tokens: list[int], max_size: int, streams: int) -> list[Guess]:
        """Guesses at what follows `tokens`, for a step that can check up to `max_size` of them."""


def offer_guesses(
    proposer: Proposer, sampler: Sampler, tokens: list[int], limit: int, streams: int
) -> None:
    """Before a step that may sample `limit` tokens. It raises what a user's drafter raises."""
    if streams <= MAX_DRAFTING_STREAMS:
        max_size = min((MAX_DRAFT + 1) // streams, limit) - 1
        offer(sampler, exit_waits_for(proposer.propose, tokens, max_size, streams))


class Speculator:
    """Checks the `speculate` argument, and applies it to each request."""

    def __init__(self, speculate: Speculate, model: Model) -> None:
        if not isinstance(speculate, bool | Model) and not callable(speculate):
            raise TypeError(
                f"speculate must be True, False, a draft Model or a drafter, not {speculate!r:.80}"
            )
        if isinstance(speculate, Model):
            _check_vocabularies(model, speculate)
            if speculate.is_recurrent:
                speculate = True
                warn_no_effect("a recurrent draft model", "here: it cannot take a wrong guess back")
        self._speculate, self._n_vocab = speculate, model.n_vocab
        self._draft_model: DraftModel | None = None
        self.draft_footprint: Footprint | None = None

    def attach(self, context: GrowingContext, streams: int, settings: Mapping[str, Any]) -> None:
        """Make the draft model's context, if there is a draft model, for up to `streams` at once.

        `context` is the main model's. It adopts the new one, so the two move and close together.
        """
        if isinstance(draft := self._speculate, Model):
            sequences = min(streams, MAX_DRAFTING_STREAMS)
            draft_context = DraftContext(draft, context.capacity.max_cells, sequences, settings)
            self.draft_footprint = footprint_of(draft_context.context)
            context.adopt(draft_context.context)
            with context.model as model:
                self._draft_model = DraftModel(draft_context, model, draft)
            self._speculate = True  # let go of the caller's handle, which they may close or drop

    def argument(self) -> Speculate:
        """The `speculate` argument for a copy. Only the thread that owns the context may ask."""
        return self._draft_model.context.context.model if self._draft_model else self._speculate

    def set_up(self, sampler: Sampler, abort: Abort) -> Proposer | None:
        """Have steps draft for a new request. Return its proposer, if Python makes its guesses."""
        proposer: Proposer | None = None
        if self._draft_model:
            proposer = DraftModelProposer(self._draft_model, sampler, abort)
        elif callable(self._speculate):
            proposer = FunctionProposer(self._speculate, self._n_vocab)
        # With a draft, a user's function would be asked for more tokens before one is given out.
        if runs_in_python(sampler.sampling):
            if proposer:
                warn_no_effect("speculate", "on a completion with logits_processors or custom")
            return None
        built_in = Drafts.LOOKUP if self._speculate else Drafts.ONLY_FORCED
        enable_drafts(sampler, Drafts.OFFERED if proposer else built_in)
        return proposer


def _check_vocabularies(model: Model, draft: Model) -> None:
    """Control and padding tokens may differ: they have no text, and at worst spoil a guess."""
    advice = "use a draft model of the same family"
    if abs(model.n_vocab - draft.n_vocab) > _MAX_PADDING:
        raise ValueError(
            f"the draft model's vocabulary has {draft.n_vocab} tokens, and the model's "
            f"{model.n_vocab}; {advice}"
        )
    for token, (ours, theirs) in enumerate(zip(model.pieces, draft.pieces, strict=False)):
        if ours != theirs and ours and theirs:
            raise ValueError(
                f"token {token} is {theirs!r:.80} in the draft model's vocabulary, and "
                f"{ours!r:.80} in the model's; {advice}"
            )
