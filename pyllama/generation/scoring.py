"""The log-probabilities of tokens that are given, not sampled."""

from collections.abc import Iterator

from pyllama.core.context.abort import Abort
from pyllama.core.context.batch import Batch
from pyllama.core.context.context import Context
from pyllama.core.sampling.logprobs import Token, token_among

MAX_LOGITS = 1 << 24  # of one decode: 64 MiB


def extend(context: Context, seq: int, tokens: list[int], abort: Abort | None) -> None:
    """Decode tokens whose logits are not needed."""
    if tokens:
        batch = Batch(len(tokens))
        batch.add(tokens, seq=seq, logits="none")
        context.decode(batch, abort)


def scored(
    context: Context, seq: int, tokens: list[int], top: int, abort: Abort | None
) -> Iterator[Token]:
    """Add all but the last of `tokens` to the sequence, giving a `Token` for all but the first."""
    with context.model as model:
        rows = max(min(MAX_LOGITS // model.n_vocab, context.n_ubatch), 1)
    for start in range(0, len(tokens) - 1, rows):
        piece = tokens[start : start + rows + 1]
        batch = Batch(len(piece))
        batch.add(piece[:-1], seq=seq, logits="all")
        context.decode(batch, abort)
        for index, token in enumerate(piece[1:]):
            yield token_among(context.logprobs(index), token, top)
