"""The log-probabilities of tokens that are given, not sampled."""

from collections.abc import Iterator

from pyllama.core.context.abort import Abort
from pyllama.core.context.batch import Batch
from pyllama.core.context.context import Context
from pyllama.core.sampling.logprobs import Token, token_among

MAX_LOGITS = 1 << 24  # the most that one decode may return, which is 64 MiB


class PromptScorer:
    """Computes `Result.prompt_logprobs`, a part of the prompt at a time.

    Token N's score comes from the logits of token N - 1. So the first token has no score, and the
    last token is not decoded here: the step that samples the first answer token does that.

    `top` is how many alternatives to list for each token, or None if no scores are wanted.
    """

    def __init__(self, prompt: list[int], top: int | None) -> None:
        self._prompt, self._top = prompt, top or 0
        self.scores: list[Token] | None = None if top is None else []
        self.unscored = 0 if top is None else len(prompt) - 1
        """How many scores are still missing."""

    def score(
        self, context: Context, seq: int, cached: int, size: int, abort: Abort | None
    ) -> None:
        """Decode up to `size` more prompt tokens, after the `cached` ones that the sequence has.

        This takes several decodes, so after a failure the sequence may have only some of them.
        """
        assert self.scores is not None
        done = len(self.scores)
        stop = min(cached + size, done + self.unscored)
        start = min(done, stop)
        if cached < start:  # the cache lost tokens that have their scores, and need no logits
            batch = Batch(start - cached)
            batch.add(self._prompt[cached:start], seq=seq, logits="none")
            context.decode(batch, abort)
        for token in score_tokens(context, seq, self._prompt[start : stop + 1], self._top, abort):
            self.scores.append(token)
            self.unscored -= 1


def score_tokens(
    context: Context, seq: int, tokens: list[int], top: int, abort: Abort | None
) -> Iterator[Token]:
    """Append `tokens[:-1]` to the sequence, and yield the scores of `tokens[1:]`."""
    with context.model as model:
        rows = max(min(MAX_LOGITS // model.n_vocab, context.n_ubatch), 1)
    for start in range(0, len(tokens) - 1, rows):
        piece = tokens[start : start + rows + 1]
        batch = Batch(len(piece))
        batch.add(piece[:-1], seq=seq, logits="all")
        context.decode(batch, abort)
        for index, token in enumerate(piece[1:]):
            yield token_among(context.logprobs(index), token, top)
