"""`Sampler`, which turns a `Sampling` into llama.cpp's chain of stages, and draws tokens."""

import functools
import os
from array import array
from collections.abc import Generator
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from pyllama._support.block import block
from pyllama._support.checks import Tokens, instance, integer, token_array
from pyllama._support.no_effect import warn_no_effect
from pyllama.constraints.lark import Lark, json_value, llguidance_library
from pyllama.core.loans import lend
from pyllama.core.media.chunks import chunks_in
from pyllama.core.model.model import Model, free_native, native_model
from pyllama.core.model.vocabulary import Vocabulary
from pyllama.core.sampling.logprobs import Token
from pyllama.core.sampling.native import LogitsSource, NativeSampler
from pyllama.core.sampling.sampling import Sampling
from pyllama.ownership import Handle, borrows
from pyllama.raw import ffi, lib
from pyllama.raw.types import llama_sampler_p, pyllama_sampling_p

Source = TypeVar("Source", bound=LogitsSource)

GREEDY = Sampling(temperature=0)
_NATIVE_SETTINGS = [name for name, _ in ffi.typeof("struct pyllama_sampling").fields or ()]
_RANDOM_SEED = 2**32 - 1  # to llama.cpp this seed means "random", so our seeds stay below it
# Dividing by a lower temperature overflows, and the draw would be the greedy one anyway.
_LOWEST_TEMPERATURE = 1e-6
# An older llama.cpp, known by its lack of this function, resets mirostat 1 when it clones it.
_CLONES_MIROSTAT_1 = hasattr(lib, "llama_process")


def _native_settings(
    sampling: Sampling, arrays: dict[str, Any], texts: dict[str, Any]
) -> pyllama_sampling_p:
    """The struct for `pyllama_sampler_new`. The caller keeps `arrays` and `texts` alive."""
    settings = {name: value for name, value in vars(sampling).items() if name in _NATIVE_SETTINGS}
    settings |= texts | arrays | {f"n_{name}": len(each) for name, each in arrays.items()}
    seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed
    settings["seed"] = seed % _RANDOM_SEED
    if sampling.temperature < _LOWEST_TEMPERATURE:
        settings["temperature"] = 0
    elif sampling.temperature_range >= sampling.temperature:
        # The temperature varies by `temperature_range` either way, so here it could reach zero,
        # and dividing by it would overflow. We keep the top, and end the range just above zero.
        hottest = sampling.temperature + sampling.temperature_range
        settings["temperature"], settings["temperature_range"] = hottest / 2, hottest / 2.00001
    if sampling.adaptive_target is None:
        settings["adaptive_target"] = -1
    if sampling.logprobs is None:
        settings["logprobs"] = -1
    return ffi.new("struct pyllama_sampling *", settings)


@functools.lru_cache(maxsize=8)  # a server's requests tend to share their grammars
def _compiled_grammar(grammar: str, vocabulary: Vocabulary) -> "array[int]":
    from pyllama.constraints.gbnf import compile_grammar

    return compile_grammar(grammar, vocabulary.find, vocabulary.size)


def _lark_texts(sampling: Sampling, lark: Lark | None) -> dict[str, Any]:
    """The struct's strings for llguidance, which enforces a JSON schema or a chat's `lark`."""
    schema = sampling.json_schema
    if lark and (schema is not None or sampling.grammar is not None or sampling.infill):
        raise ValueError(
            f"the {lark.subject} constrains this text already, so it cannot go with a grammar, "
            "json_schema or infill; leave one out"
        )
    if isinstance(schema, str):
        lark = Lark(f"start: {json_value(schema)}", subject="JSON schema")
    if lark is None:
        return {}
    texts = {
        "lark": lark.text.encode(),
        "lark_subject": lark.subject.encode(),
        "llguidance_library": llguidance_library(lark.subject),
    }
    return {name: ffi.new("char[]", text) for name, text in texts.items()}


@borrows
def _sample(_: Handle[Source], source: object, sampler: NativeSampler, index: int) -> int | None:
    """Sample while the context is borrowed too. None if the handle is not a context."""
    return source.sample(sampler, index) if isinstance(source, LogitsSource) else None


class Sampler(Handle[NativeSampler]):
    """Chooses tokens as `sampling` says, and remembers them. It belongs to one thread.

    `sampling=None` is greedy. `repeat_penalty` and DRY count `prompt` as text already seen, while
    `frequency_penalty` and `presence_penalty` count only the tokens that it samples or accepts.
    The `input_ids` of a logits processor are `prompt` and then those tokens.
    """

    def __init__(
        self,
        model: Model,
        sampling: Sampling | None = None,
        prompt: Tokens = (),
        *,
        _lark: Lark | None = None,
        _in_completion: bool = False,
    ) -> None:
        sampling = GREEDY if sampling is None else instance("sampling", sampling, Sampling)
        if sampling.prompt_logprobs is not None and not _in_completion:
            warn_no_effect("prompt_logprobs", "on a Sampler; give it to a Session or an Engine")
        with instance("model", model, Model).share() as model:
            base = native_model(model)
            base.require_tokenizer()
            vocabulary, grammar = base.vocabulary, sampling.grammar
            texts = _lark_texts(sampling, _lark)
            program = array("i") if grammar is None else _compiled_grammar(grammar, vocabulary)
            if sampling.infill and vocabulary.special.eot is None:
                raise ValueError("infill=True needs a model with an end-of-turn token")
            uses_dry = sampling.dry_multiplier > 0
            breakers = [ffi.new("char[]", b.encode()) for b in sampling.dry_breakers if uses_dry]
            lookback = max(sampling.penalty_last_n, sampling.dry_last_n * uses_dry, 1)
            seen = token_array(prompt)
            if chunks_in(prompt):  # the penalties do not count a picture's tokens
                seen = array("i", [token for token in seen if token >= 0])
            penalized = seen[-lookback:] if sampling.penalize_prompt else array("i")
            arrays = {
                "biases": ffi.new("llama_logit_bias[]", sampling.logit_bias),
                "breakers": ffi.new("char *[]", breakers),
                "program": ffi.from_buffer("int32_t[]", program),
                "trigger": ffi.new("llama_token[]", _lark.trigger if _lark else ()),
                "prompt": ffi.from_buffer("llama_token[]", penalized),
            }
            pointer = lib.pyllama_sampler_new(
                base.pointer, _native_settings(sampling, arrays, texts)
            )
            self._own(NativeSampler(pointer, vocabulary, sampling, seen), model)

    def _own(self, native: NativeSampler, model: Model) -> None:
        super().__init__(native, free_native, depends_on=[model])
        self._model = model.share()
        # For the properties that only read Python data. They take no borrow, so that they also work
        # inside a logits processor, while the sampler is busy.
        self._unborrowed = native

    def close(self) -> None:
        super().close()
        self._model.close()

    @block
    def pointer(self) -> Generator[llama_sampler_p, None, None]:
        """Borrow the raw pointer. Until the block ends the sampler cannot be closed or moved."""
        with super().pointer() as native, lend(self, native.pointer.raw) as pointer:
            lib.pyllama_sampler_lend(native.pointer)
            yield pointer

    @property
    def sampling(self) -> Sampling:
        return self._unborrowed.sampling

    @property
    def logprobs(self) -> Token | None:
        """The last sampled token with its log-probability, if `sampling.logprobs` is set."""
        return next(reversed(self._unborrowed.reports), None)

    @borrows
    def sample(self, native: NativeSampler, ctx: Handle[Source], index: int = -1) -> int:
        """Choose from the logits at `index` in the context's last batch, and accept the token."""
        if not isinstance(ctx, Handle) or (token := _sample(ctx, native, index)) is None:
            raise TypeError(f"ctx must be a Context, not {type(ctx).__name__}")
        return token

    @borrows
    def sample_logits(self, native: NativeSampler, logits: npt.ArrayLike) -> int:
        """Choose from a row of logits of your own, and accept the token."""
        return native.draw_and_report(native.vocabulary.logits_row(logits))

    @borrows
    def accept(self, native: NativeSampler, token: int) -> None:
        """Count a token as sampled that was chosen some other way. `sample` does this itself."""
        token = integer("token", token, 0, native.vocabulary.size - 1)
        lib.pyllama_sampler_accept(native.pointer, token)

    @borrows
    def allowed(self, native: NativeSampler) -> npt.NDArray[np.bool_]:
        """For each token, whether the grammar or schema lets it come next."""
        return np.isfinite(native.constrained(np.zeros(native.vocabulary.size, np.float32)))

    @borrows
    def reset(self, native: NativeSampler) -> None:
        """Go back to how it was made, random state included."""
        lib.pyllama_sampler_reset(native.pointer)
        native.reports = []

    @borrows
    def clone(self, native: NativeSampler) -> Self:
        """An independent sampler that would go on to choose the same tokens."""
        if native.sampling.adaptive_target is not None:
            raise ValueError("llama.cpp cannot copy the random state of adaptive_target sampling")
        if native.sampling.mirostat == 1 and not _CLONES_MIROSTAT_1:
            raise ValueError("this llama.cpp cannot copy the state of mirostat=1; use mirostat=2")
        pointer = lib.pyllama_sampler_clone(native.pointer)
        copy = NativeSampler(pointer, native.vocabulary, native.sampling, native.prompt)
        clone = type(self).__new__(type(self))
        Sampler._own(clone, copy, self._model)
        return clone


@borrows
def latest_logprobs(_: Sampler, native: NativeSampler) -> list[Token]:
    """The tokens of the last call that sampled any, each with its log-probabilities."""
    return native.reports
