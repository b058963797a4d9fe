"""One completion, as the thread that generates it sees it.

A `Generation` never runs a step itself, so that an engine can put many of them into one batch.
A session and an engine both drive it like this:

    generation.start()
    while not generation.ended:
        feed = generation.feed(seq, cached, limit, streams)
        [drawn] = context.generate([feed])
        generation.take(drawn)
    generation.finish()
"""

import contextlib
import time
from collections.abc import Sequence

from pyllama._support.failures import for_reader
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import Context
from pyllama.core.context.step import Drawn, Feed
from pyllama.core.media.chunks import chunk_around, chunks_in
from pyllama.core.model.model import Model
from pyllama.core.sampling.logprobs import Token
from pyllama.core.sampling.native import runs_in_python
from pyllama.core.sampling.sampler import Sampler, latest_logprobs
from pyllama.errors import ContextFullError, GrammarError, MovedError
from pyllama.generation.output import OutputProcessor, TextProcessor
from pyllama.generation.request import PreparedRequest
from pyllama.generation.result import FinishReason
from pyllama.generation.result_builder import ResultBuilder
from pyllama.generation.scoring import PromptScorer
from pyllama.generation.speculation.speculator import Speculator, offer_guesses
from pyllama.generation.stream import Producer, Stream
from pyllama.generation.timings import Stopwatch


class Generation:
    """Owns a completion's tokens and sampler, and decides when and why the completion ends.

    It is made on the caller's thread, so that a bad grammar raises there. From `start` on, only
    the generating thread uses it. `context_length` bounds the prompt and the answer together.
    """

    def __init__(
        self,
        model: Model,
        prepared: PreparedRequest,
        context_length: int,
        producer: Producer,
        speculator: Speculator,
        abort: Abort,
    ) -> None:
        sampling, max_tokens = prepared.request.sampling, prepared.request.max_tokens
        self.prepared, self.stopwatch = prepared, Stopwatch()
        self.tokens = list(prepared.prompt)
        """The prompt, followed by the tokens generated so far."""
        self.prompt_length = len(prepared.prompt)
        self.media = chunks_in(prepared.prompt)
        self.cached_tokens: int | None = None
        """How many prompt tokens were found in the cache. None until the driver has looked."""
        if sampling.prompt_logprobs is not None and (self.media or prepared.encoder_input):
            raise ValueError(
                "prompt_logprobs needs a prompt that the model could have written, unlike a "
                "picture or an encoder's input; use Session.score for the text that follows"
            )
        self.scorer = PromptScorer(self.tokens, sampling.prompt_logprobs)

        self.max_length = context_length
        """The length of `tokens` at which the completion ends."""
        self._reason_at_max_length: FinishReason = "context_full"
        if max_tokens is not None and self.prompt_length + max_tokens <= context_length:
            self.max_length, self._reason_at_max_length = self.prompt_length + max_tokens, "length"
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        """Compare it with None, because an exception of a user's class can be falsy."""
        self._end_tokens = model.special_tokens.endings
        self._end_if_at_max_length()

        self.stream = Stream(producer, prepared.chat is not None, sampling.logprobs is not None)
        self.stream.prompt = prepared.encoder_input or prepared.prompt
        self._output = _output_processor(model, prepared)
        self._result = ResultBuilder(self.stream, self._output, self.scorer)
        self.sampler = Sampler(
            model, sampling, prepared.prompt, _lark=prepared.lark, _in_completion=True
        )
        self._proposer = speculator.set_up(self.sampler, abort)
        self._sampler_parcel = self.sampler.send()

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def reusable(self) -> int:
        """How many of `tokens`, from the first, may be taken from a cache.

        A cache has no logits. So the last token must be decoded again, to sample after it, and so
        must every token whose logits the scorer still needs. A picture's chunk is never split.
        """
        return chunk_around(self.tokens, len(self.tokens) - 1 - self.scorer.unscored)[0]

    def start(self) -> None:
        """Move the sampler to the calling thread, which is the one that generates."""
        self._sampler_parcel.receive()
        self.stopwatch.started = time.monotonic()

    def score(
        self, context: Context, seq: int, cached: int, size: int, abort: Abort | None
    ) -> None:
        """Run `PromptScorer.score`. With `max_tokens=0`, the last score ends the completion."""
        self.scorer.score(context, seq, cached, size, abort)
        self._end_if_at_max_length()

    def feed(self, seq: int, cached: int, limit: int, streams: int) -> Feed:
        """This completion's part of the next step, for a sequence with its first `cached` tokens.

        The step may sample up to `limit` tokens, and its batch has this many `streams`.
        """
        tokens = self.tokens
        # The first token is sampled alone, so that the reader gets it at once.
        limit = min(limit, self.max_length - len(tokens)) if len(tokens) > self.prompt_length else 1
        limit = self._output.limit(min(limit, max(self.stream.room_ahead, 1)))
        if self._proposer:
            try:
                offer_guesses(self._proposer, self.sampler, tokens, limit, streams)
            except BaseException as error:  # a user's drafter failed, which ends this request alone
                self.error = error
        return Feed(tokens[cached:], seq, self.sampler, limit, (), self._output.stops.last_bytes)

    def take(self, drawn: Drawn) -> None:
        """Publish the tokens that a step sampled, up to the one that ends the completion."""
        stream = self.stream
        self.stopwatch.note_tokens()
        logprobs = None if stream.logprobs is None else latest_logprobs(self.sampler)
        for index, token in enumerate(drawn.tokens):
            if self.ended:
                break
            if token not in self._end_tokens or not self._replace_end():
                self._publish(token, None if logprobs is None else logprobs[index])
        if not self.ended:
            self.error = drawn.error
        self._write(self._output.due_tokens())
        if stream.output_waiters:
            stream.producer.will_wake(stream.output_waiters)

    def run_out_of_room(self, error: ContextFullError) -> None:
        """The cache cannot grow. An answer ends where it is, and a prompt fails with the error."""
        if len(self.tokens) > self.prompt_length:
            self.finish_reason = "context_full"
        else:
            self.error = error

    def finish(self) -> None:
        """End the stream with a `Result` or an error. The stream ends even if this method fails.

        A completion that has neither a finish reason nor an error ends as "cancelled".
        """
        try:
            # If `start` was never called, the sampler is still in its parcel and is freed with it.
            with contextlib.suppress(MovedError):
                self.sampler.close()
            reason, timings = self.finish_reason or "cancelled", self.stopwatch.timings()
            outcome = (
                self._result.build(reason, self.cached_tokens or 0, timings)
                if self.error is None
                else for_reader(self.error)
            )
        except BaseException as error:
            outcome = error.with_traceback(None)
        # Once a reader raises the error, its traceback holds the reader's frames. Keeping the
        # error here would keep those frames alive.
        self.error = None
        self.stream.end(outcome)

    def _publish(self, token: int, details: Token | None) -> None:
        stream, output = self.stream, self._output
        if is_end := token in self._end_tokens:
            self._result.end_token = Token(token) if details is None else details
        else:
            stream.add_token(token, details)
            self.tokens.append(token)
        stream.add_output(*output.push(token))
        if output.stops.stopped:
            self.finish_reason = "stop"
        elif is_end:
            self.finish_reason = "eos"
        else:
            self._end_if_at_max_length()

    def _replace_end(self) -> bool:
        """Take back an end that comes too early, unless Python chose it. True if it did."""
        if runs_in_python(self.prepared.request.sampling):
            return False
        if not (others := self._output.in_place_of_end()):
            return False
        self.sampler.reset()  # it has accepted the end, and can only go back to its start
        for token in self.tokens[self.prompt_length :]:
            self.sampler.accept(token)
        length = len(self.tokens)
        self._write(others)
        return len(self.tokens) > length

    def _write(self, tokens: Sequence[int]) -> None:
        """Add tokens that the model did not choose. The next step decodes them like a prompt."""
        for token in tokens:
            if self.ended:
                break
            try:
                self.sampler.accept(token)
            except ValueError:  # the caller's own grammar forbids it here, but may allow it later
                break
            except GrammarError as error:
                self.error = error
            else:
                self._publish(token, Token(token, 0.0))

    def _end_if_at_max_length(self) -> None:
        if len(self.tokens) >= self.max_length and not self.scorer.unscored:
            self.finish_reason = self._reason_at_max_length


def _output_processor(model: Model, prepared: PreparedRequest) -> OutputProcessor:
    stops = prepared.request.stop
    if prepared.chat is None:
        # An encoder-decoder's output is a new text, where any other completion continues a prompt.
        return TextProcessor(model, stops, starts_text=bool(prepared.encoder_input))
    from pyllama.generation.chat_output import ChatProcessor  # the reply parser is slow to import

    return ChatProcessor(model, stops, prepared.chat)
