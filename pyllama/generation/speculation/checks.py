"""Whether one model can draft for another."""

from pyllama.core.model.model import Model

# The members of a family (Qwen, Gemma) pad one vocabulary to different sizes.
_MOST_PADDING = 128


def check_vocabularies(model: Model, draft: Model) -> None:
    """Control and padding tokens may differ: they have no text, and at worst spoil a guess."""
    advice = "use a draft model of the same family"
    if abs(model.n_vocab - draft.n_vocab) > _MOST_PADDING:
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
