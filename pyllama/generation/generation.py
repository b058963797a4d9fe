"""One completion, as the thread that generates it sees it."""

import contextlib
from typing import TYPE_CHECKING

from pyllama._support.exit import exit_waits_for
from pyllama._support.failures import for_reader
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import Context
from pyllama.core.context.step import Drawn, Feed
from pyllama.core.media.chunks import chunk_around, chunks_in
from pyllama.core.model.model import Model
from pyllama.core.sampling.logprobs import Token
from pyllama.core.sampling.sampler import Sampler, forced_draft, latest_logprobs
from pyllama.errors import MovedError
from pyllama.generation.request import PreparedRequest
from pyllama.generation.result import FinishReason, Result
from pyllama.generation.scoring import extend, scored
from pyllama.generation.speculation.drafters import SpeculationFactory
from pyllama.generation.stream import Stream
from pyllama.generation.text import Detokenizer

if TYPE_CHECKING:
    from pyllama.chat.parse.parser import Delta
    from pyllama.generation.reply import Reply


class Generation:
    """Made on the caller's thread, where bad arguments raise, and then run on the producer's."""

    def __init__(
        self,
        model: Model,
        prepared: PreparedRequest,
        stream: Stream,
        room: int,
        speculate: SpeculationFactory,
    ) -> None:
        request, lark = prepared.request, prepared.chat.lark if prepared.chat else None
        self.prepared, self.request, self.stream = prepared, request, stream
        self.tokens = list(prepared.prompt)
        """The prompt, and then what is generated."""
        self.prompt_length = len(prepared.prompt)
        self.cached = 0
        self.media = chunks_in(prepared.prompt)
        if request.sampling.prompt_logprobs is not None and (self.media or prepared.encoder_input):
            raise ValueError(
                "prompt_logprobs needs a prompt that the model could have written, unlike a "
                "picture or an encoder's input; use Session.score for the text that follows"
            )
        wanted = room + 1 if request.max_tokens is None else self.prompt_length + request.max_tokens
        self.max_length = min(wanted, room)
        self._at_limit: FinishReason = "length" if wanted <= room else "context_full"
        self._scores: list[Token] = []  # of the prompt's tokens, from the second on
        self._end_token: Token | None = None
        self.ending: FinishReason | None = None
        self._end_if_full()
        self.error: BaseException | None = None  # test it by identity: an error can be falsy

        self._detokenizer = Detokenizer(
            model, request.stop, starts_text=bool(prepared.encoder_input)
        )
        self._reply: Reply | None = None
        if prepared.chat:
            from pyllama.generation import reply  # with Jinja, which is slow to import

            self._reply = reply.Reply(model, prepared.chat.parser(), request.stop)
            stream.deltas = []
        self._stops = (self._reply or self._detokenizer).filter
        self._endings = model.special_tokens.endings
        self._speculation = speculate(request.sampling)
        if request.sampling.logprobs is not None:
            stream.logprobs = []
        sampling = request.sampling
        constrained = any((lark, sampling.grammar, sampling.json_schema))
        # A recurrent model cannot take a wrong guess back.
        self._drafts_forced = constrained and sampling.custom is None and not model.is_recurrent
        self.sampler = Sampler(model, sampling, prepared.prompt, _lark=lark, _in_completion=True)
        self._parcel = self.sampler.send()

    @property
    def ended(self) -> bool:
        return self.ending is not None or self.error is not None

    @property
    def unscored(self) -> int:
        """How many prompt tokens have yet to be decoded for their logits. `feed` takes the last."""
        if self.request.sampling.prompt_logprobs is None:
            return 0
        return self.prompt_length - 1 - len(self._scores)

    @property
    def reusable(self) -> int:
        """How many of the tokens may come from a cache, which has no logits."""
        return chunk_around(self.tokens, len(self.tokens) - 1 - self.unscored)[0]

    def start(self) -> None:
        self._parcel.receive()

    def score(self, context: Context, seq: int, held: int, size: int, abort: Abort | None) -> None:
        """Decode up to `size` more of the prompt, after the `held` tokens that the sequence has.

        It takes several decodes, so a failure may leave the sequence with some of them.
        """
        stop = min(held + size, self.prompt_length - 1)
        start = min(self.reusable, stop)
        extend(context, seq, self.tokens[held:start], abort)
        top = self.request.sampling.prompt_logprobs or 0
        for token in scored(context, seq, self.tokens[start : stop + 1], top, abort):
            self._scores.append(token)
        self._end_if_full()

    def _end_if_full(self) -> None:
        if len(self.tokens) >= self.max_length and not self.unscored:
            self.ending = self._at_limit

    def feed(self, seq: int, held: int, limit: int, draft_room: int) -> Feed:
        """What continues a sequence that has the first `held` tokens, by up to `limit` more."""
        tokens = self.tokens
        # The first token goes out at once.
        limit = min(limit, self.max_length - len(tokens)) if len(tokens) > self.prompt_length else 1
        room = min(draft_room, limit - 1)
        draft = forced_draft(self.sampler, room) if self._drafts_forced else []
        if self._speculation and draft_room and not draft:
            try:
                draft = exit_waits_for(self._speculation.draft, tokens, room)
            except BaseException as error:  # the user's drafter: it ends this completion alone
                self.error = error
        return Feed(tokens[held:], seq, self.sampler, limit, draft, self._stops.last_bytes)

    def take(self, drawn: Drawn) -> None:
        """Publish what was sampled, and see whether it is the end."""
        stream = self.stream
        details = [] if stream.logprobs is None else latest_logprobs(self.sampler)
        for index, token in enumerate(drawn.tokens):
            if self.ended:
                break
            if token not in self._endings:
                if stream.logprobs is not None:
                    stream.logprobs.append(details[index])
                stream.tokens.append(token)
                self.tokens.append(token)
            else:
                self._end_token = Token(token) if stream.logprobs is None else details[index]
            self._read(token)
            if self._stops.stopped:
                self.ending = "stop"
            elif token in self._endings:
                self.ending = "eos"
            else:
                self._end_if_full()
        if not self.ended:
            self.error = drawn.error
        if self._speculation:
            self._speculation.observe(drawn.tokens)
        if stream.readers:
            stream.producer.will_wake(stream.readers)

    def _read(self, token: int) -> None:
        reply = self._reply
        self._publish(*reply.push(token) if reply else (self._detokenizer.push(token), []))

    def _publish(self, text: str, deltas: "list[Delta]") -> None:
        stream = self.stream
        if stream.logprobs is not None:  # before the deltas, which a reader may take at once
            count = bool(text) if stream.deltas is None else len(deltas)
            stream.logprob_counts += [len(stream.logprobs)] * count
        if text:
            stream.text.append(text)
        if stream.deltas is not None:
            stream.deltas += deltas
            stream.pieces += [delta.content for delta in deltas if delta.content]
        elif text:
            stream.pieces.append(text)

    def finish(self) -> None:
        """End the stream whatever fails; as cancelled, unless it has ended otherwise."""
        try:
            with contextlib.suppress(MovedError):  # never started: it goes with its parcel
                self.sampler.close()
            outcome = self._result() if self.error is None else for_reader(self.error)
        except BaseException as error:
            outcome = error.with_traceback(None)
        self.error = None  # once raised, it holds the reader's frames
        self.stream.end(outcome)

    def _result(self) -> Result:
        stream, request, reply = self.stream, self.request, self._reply
        prepared = self.prepared
        self._publish(*reply.finish() if reply else (self._detokenizer.finish(), []))
        if self.ending == "eos" and self._stops.stopped:  # in text that was held back until now
            self.ending = "stop"
        text, message, reason = "".join(stream.text), None, self.ending or "cancelled"
        if reply and prepared.chat:
            message = reply.message()
            text = message["content"] or ""
            if message.get("tool_calls") and reason in ("eos", "stop"):
                reason = "tool_calls"
            if reason == "eos":
                stream.unparsed = prepared.chat.answer
        return Result(
            text,
            stream.tokens.copy(),
            reason,
            len(prepared.encoder_input) or self.prompt_length,
            self.cached,
            None if stream.logprobs is None else stream.logprobs.copy(),
            message,
            dropped_messages=prepared.chat.dropped_messages if prepared.chat else 0,
            prompt_logprobs=None if request.sampling.prompt_logprobs is None else self._scores,
            end_token=self._end_token,
        )
