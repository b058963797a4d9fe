"""Making a completion's `Result` from what its parts have collected."""

from pyllama.core.sampling.logprobs import Token
from pyllama.generation.output import OutputProcessor
from pyllama.generation.result import FinishReason, Result
from pyllama.generation.scoring import PromptScorer
from pyllama.generation.stream import Stream
from pyllama.generation.timings import Timings


class ResultBuilder:
    def __init__(self, stream: Stream, output: OutputProcessor, scorer: PromptScorer) -> None:
        self._stream, self._output, self._scorer = stream, output, scorer
        self.end_token: Token | None = None
        """The end-of-generation token, which is in neither the stream's tokens nor its text."""

    def build(self, reason: FinishReason, cached_tokens: int, timings: Timings) -> Result:
        """Publish the text that was still held back, and return the result. Call it once."""
        stream, output = self._stream, self._output
        stream.add_output(*output.finish())
        if reason == "eos" and output.stops.stopped:  # the held-back text had a stop string in it
            reason = "stop"
        result = output.amend(
            Result(
                text="".join(stream.text),
                tokens=stream.tokens.copy(),
                finish_reason=reason,
                prompt_tokens=len(stream.prompt),
                cached_tokens=cached_tokens,
                logprobs=None if stream.logprobs is None else stream.logprobs.copy(),
                prompt_logprobs=self._scorer.scores,
                end_token=self.end_token,
                stop_string=output.stops.found,
                timings=timings,
            )
        )
        if result.finish_reason == "eos":  # any other answer was cut off, or calls a tool
            stream.answer_format = output.answer_format
        return result
