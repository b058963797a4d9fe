"""A session's sequence on a model such as T5, whose tokens are the input of its encoder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pyllama._support.checks import Logits, Prompt, integer
from pyllama.core.context.abort import Abort
from pyllama.core.context.memory import check_state
from pyllama.core.context.state import State, state_of_tokens
from pyllama.core.model.model import Model
from pyllama.core.sampling.logprobs import log_softmax
from pyllama.errors import ContextFullError
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest
from pyllama.generation.speculation.speculator import Speculator
from pyllama.raw import lib
from pyllama.session.sequence import Current, Sequence


class EncoderDecoderSequence(Sequence):
    """The session's tokens are the encoder's input, and the context's sequence is the output.

    In an encoder every token sees all the others, so nothing can be kept after an edit. An edit
    therefore only changes the tokens, and the whole input is encoded when it is next needed.
    """

    def __init__(
        self, model: Model, n_ctx: int | None, params: Mapping[str, Any], speculator: Speculator
    ) -> None:
        super().__init__(model, n_ctx, params, speculator)
        with self.model.pointer() as raw:
            start, special = lib.llama_model_decoder_start_token(raw), self.model.special_tokens
        self._decoder_prompt = [start if start >= 0 else special.bos or 0]
        self._eos = [] if special.eos is None else [special.eos]
        self._encoded: list[int] | None = None  # the input that the context has encoded

    def _can_generate(self, params: Mapping[str, Any]) -> bool:
        with self._context.model as model, model.pointer() as raw:
            return lib.llama_model_has_decoder(raw) and not params.get("embeddings")

    def logits(self, abort: Abort | None = None) -> Logits:
        if not self._current.tokens:
            raise ValueError("the session is empty, and has no logits; advance() it first")
        self._encode(self._with_eos(self._current.tokens), abort)
        self._trim(self._decoder_prompt, 0)
        self._decode(self._decoder_prompt, abort)
        return self._context.logits(-1)

    def remove(self, start: int, stop: int | None, approximate: bool) -> None:
        tokens = self._current.tokens
        start = integer("start", start, 0, len(tokens))
        stop = len(tokens) if stop is None else integer("stop", stop, start, len(tokens))
        self._current = Current(tokens[:start] + tokens[stop:])

    def assign(self, tokens: list[int]) -> None:
        """Do nothing: a completion's prompt is the decoder's, and must not replace the input."""

    def memory_size(self) -> int:
        return 0

    def save(self, abort: Abort | None = None) -> State:
        return state_of_tokens(bytes.fromhex(self._context.fingerprint), self._current.tokens)

    def restore(self, state: State, abort: Abort | None = None) -> None:
        check_state(self._context, state)
        self._set_tokens(state.tokens, abort)

    def score(self, continuations: Iterable[Prompt], abort: Abort | None = None) -> list[float]:
        checked = self._continuations(continuations, self.n_ctx, first=True)
        return self._score_each(
            self._decoder_prompt, log_softmax(self.logits(abort)), checked, abort
        )

    def for_decoder(self, prepared: PreparedRequest) -> PreparedRequest:
        if prepared.chat:
            raise ValueError("an encoder-decoder model does not chat; advance() and complete()")
        source = tuple(self._with_eos(list(prepared.prompt)))
        return replace(prepared, prompt=tuple(self._decoder_prompt), encoder_input=source)

    def generate(self, generation: Generation, abort: Abort) -> None:
        source = list(generation.prepared.encoder_input)
        generation.cached_tokens = len(source) if source == self._encoded else 0
        self._encode(source, abort)
        self._run_steps(generation, abort)

    def _with_eos(self, tokens: list[int]) -> list[int]:
        """The model was trained on inputs that end with EOS."""
        return tokens if tokens[-1:] == self._eos else tokens + self._eos

    def _set_tokens(self, tokens: list[int], abort: Abort | None) -> None:
        length = len(self._with_eos(tokens))
        limit = min(self.n_ctx, self._context.n_ubatch)  # an input is encoded in one micro-batch
        if length > limit:
            raise ContextFullError(
                f"the input has {length} tokens with its end, and the encoder takes {limit}",
                ["shorten it"],
                ["n_ctx" if limit == self.n_ctx else "n_ubatch"],
            )
        self._current = Current(tokens)

    def _encode(self, source: list[int], abort: Abort | None) -> None:
        if source != self._encoded:
            self._encoded = None  # if encoding fails, the context has neither input
            self._context.encode(source, abort)
            self._encoded = source
