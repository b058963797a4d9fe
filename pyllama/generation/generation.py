"""One completion, as the thread that generates it sees it."""

from collections.abc import Callable, Iterable

from pyllama._checks import integer
from pyllama.core.model import Model
from pyllama.core.sampler import Sampler
from pyllama.core.sampling import Sampling
from pyllama.core.step import Drawn, Feed
from pyllama.generation.failure import for_reader
from pyllama.generation.result import FinishReason, Result
from pyllama.generation.speculation import Speculation
from pyllama.generation.stream import Producer, Stream
from pyllama.generation.text import TextFilter, stop_strings


class Generation:
    """Made on the caller's thread, where bad arguments raise, and then run on the producer's."""

    sampler: Sampler

    def __init__(
        self,
        model: Model,
        producer: Producer,
        prompt: list[int],
        room: int,
        max_tokens: int | None,
        sampling: Sampling | None,
        stop: str | Iterable[str] | None,
        speculation: Callable[[], Speculation] | None,
    ) -> None:
        self.tokens = prompt
        """The prompt, and then what is generated."""
        self.prompt_length = len(prompt)
        self.cached = 0
        self.max_length = room
        self._at_limit: FinishReason = "context_full"
        if max_tokens is not None:
            wanted = len(prompt) + integer("max_tokens", max_tokens, 0, 2**63)
            if wanted <= room:
                self.max_length, self._at_limit = wanted, "length"
        self.ending: FinishReason | BaseException | None = None
        """Why it is over; None while it goes on."""
        if len(prompt) >= self.max_length:
            self.ending = self._at_limit

        self.stream = Stream(producer)
        self._filter = TextFilter(stop_strings(stop))
        self._text: list[str] = []
        self._pieces = model.pieces
        self._endings = model.special_tokens.endings
        self._speculation = speculation() if speculation else None
        sampler = Sampler(model, sampling, prompt)
        if sampler.sampling.logprobs is not None:
            self.stream.logprobs = []
        self._parcel = sampler.send()

    def start(self) -> None:
        self.sampler = self._parcel.receive()

    def feed(self, seq: int, held: int, limit: int, draft_room: int) -> Feed:
        """What continues a sequence that has the first `held` tokens, by up to `limit` more."""
        tokens = self.tokens
        # The first token goes out at once.
        limit = min(limit, self.max_length - len(tokens)) if len(tokens) > self.prompt_length else 1
        draft: list[int] = []
        if self._speculation and draft_room:
            try:
                draft = self._speculation.draft(tokens, min(draft_room, limit - 1))
            except BaseException as error:  # the user's drafter: it ends this completion alone
                self.ending = error
        return Feed(tokens[held:], seq, self.sampler, limit, draft, self._filter.last_bytes)

    def take(self, drawn: Drawn) -> None:
        """Publish what was sampled, and see whether it is the end."""
        stream = self.stream
        for token in drawn.tokens:
            if self.ending:
                break
            if token in self._endings:
                self.ending = "eos"
                break
            if stream.logprobs is not None and (details := self.sampler.logprobs):
                stream.logprobs.append(details)
            stream.tokens.append(token)
            self.tokens.append(token)
            self._publish(self._filter.push(self._pieces[token]))
            if self._filter.stopped:
                self.ending = "stop"
            elif len(self.tokens) >= self.max_length:
                self.ending = self._at_limit
        if drawn.error and not self.ending:
            self.ending = drawn.error
        if self._speculation:
            self._speculation.observe(drawn.tokens)
        if stream.readers:
            stream.producer.will_wake(stream.readers)

    def _publish(self, text: str) -> None:
        if text:
            self._text.append(text)
            self.stream.pieces.append(text)

    def finish(self) -> None:
        """End the stream, as cancelled unless `ending` says otherwise."""
        stream, ending = self.stream, self.ending or "cancelled"
        self.sampler.close()
        if isinstance(ending, BaseException):
            self.ending = None  # once raised, it holds the reader's frames
            stream.end(for_reader(ending))
            return
        self._publish(self._filter.push(b"", final=True))
        logprobs = None if stream.logprobs is None else stream.logprobs.copy()
        text, tokens = "".join(self._text), stream.tokens.copy()
        stream.end(Result(text, tokens, ending, self.prompt_length, self.cached, logprobs))
