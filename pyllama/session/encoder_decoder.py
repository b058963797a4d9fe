"""A session's sequence on a model such as T5, whose tokens are the input of its encoder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pyllama._support.checks import Logits, Prompt, integer
from pyllama.core.context.abort import Abort
from pyllama.core.context.memory import check_state
from pyllama.core.context.state import State, state_of_tokens
from pyllama.core.sampling.logprobs import log_softmax
from pyllama.errors import ContextFullError
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest
from pyllama.raw import lib
from pyllama.session.sequence import Current, Sequence


class EncoderDecoderSequence(Sequence):
    """Every input token sees all others, so any edit means encoding anew, once it is needed.

    The context's own sequence holds an output, which never joins the session's tokens.
    """

    _encoded: list[int] | None = None

    def _generates(self, params: Mapping[str, Any]) -> bool:
        with self._context.model as model, model.pointer() as raw:
            start, special = lib.llama_model_decoder_start_token(raw), model.special_tokens
            self._start = [start if start >= 0 else special.bos or 0]
            self._end = [] if special.eos is None else [special.eos]
            return lib.llama_model_has_decoder(raw) and not params.get("embeddings")

    def logits(self, abort: Abort | None = None) -> Logits:
        if not self._current.tokens:
            raise ValueError("the session is empty, and has no logits; advance() it first")
        self._encode(self._input(self._current.tokens), abort)
        self._trim(self._start, 0)
        self._decode(self._start, abort)
        return self._context.logits(-1)

    def remove(self, start: int, stop: int | None, approximate: bool) -> None:
        tokens = self._current.tokens
        start = integer("start", start, 0, len(tokens))
        stop = len(tokens) if stop is None else integer("stop", stop, start, len(tokens))
        self._current = Current(tokens[:start] + tokens[stop:])

    def assign(self, tokens: list[int]) -> None:
        """A completion's prompt is the decoder's, and leaves the input as it is."""

    def memory_size(self) -> int:
        return 0

    def save(self, abort: Abort | None = None) -> State:
        return state_of_tokens(bytes.fromhex(self._context.fingerprint), self._current.tokens)

    def restore(self, state: State, abort: Abort | None = None) -> None:
        check_state(self._context, state)
        self._set_tokens(state.tokens, abort)

    def score(self, continuations: Iterable[Prompt], abort: Abort | None = None) -> list[float]:
        checked = self._continuations(continuations, self.n_ctx, first=True)
        return self._score_each(self._start, log_softmax(self.logits(abort)), checked, abort)

    def request(self, request: PreparedRequest) -> PreparedRequest:
        if request.chat:
            raise ValueError("an encoder-decoder model does not chat; advance() and complete()")
        source = tuple(self._input(list(request.prompt)))
        return replace(request, prompt=tuple(self._start), encoder_input=source)

    def generate(self, generation: Generation, abort: Abort) -> None:
        source = list(generation.prepared.encoder_input)
        generation.cached = len(source) if source == self._encoded else 0
        self._encode(source, abort)
        self._generate_on(generation, abort)

    def _input(self, tokens: list[int]) -> list[int]:
        """The model was trained on inputs that end with EOS."""
        return tokens if tokens[-1:] == self._end else tokens + self._end

    def _set_tokens(self, tokens: list[int], abort: Abort | None) -> None:
        room = min(self.n_ctx, self._context.n_ubatch)
        if len(self._input(tokens)) > room:
            limit = "n_ctx" if room == self.n_ctx else "n_ubatch"
            raise ContextFullError(
                f"the input has {len(self._input(tokens))} tokens with its end, and the encoder "
                f"takes {room}",
                ["shorten it"],
                [limit],
            )
        self._current = Current(tokens)

    def _encode(self, source: list[int], abort: Abort | None) -> None:
        if source != self._encoded:
            self._encoded = None
            self._context.encode(source, abort)
            self._encoded = source
