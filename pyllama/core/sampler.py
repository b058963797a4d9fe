"""Choosing tokens."""

import functools
import os
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from pyllama._checks import Tokens, instance, integer, token_array
from pyllama.core.logprobs import Token, describe
from pyllama.core.model import Model
from pyllama.core.sampling import Sampling
from pyllama.core.vocabulary import Vocabulary
from pyllama.ownership import Handle, borrows
from pyllama.raw import ffi, lib

if TYPE_CHECKING:
    from pyllama.core.context import Context
    from pyllama.core.json_schema import JsonMatcher

GREEDY = Sampling(temperature=0)
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32)])
_NATIVE_SETTINGS = [name for name, _ in ffi.typeof("struct pyllama_sampling").fields or ()]
_RANDOM_SEED = 2**32 - 1  # llama.cpp takes this one to mean "any"
_COLDEST = 1e-6  # below this, dividing overflows, and the outcome is the greedy one anyway
_CLONES_MIROSTAT_1 = hasattr(lib, "llama_process")  # older versions give a fresh one instead


def _native_settings(sampling: Sampling) -> Any:
    settings = {name: getattr(sampling, name) for name in _NATIVE_SETTINGS}
    seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed
    settings["seed"] = seed % _RANDOM_SEED
    if sampling.temperature < _COLDEST:
        settings["temperature"] = 0
    elif sampling.temperature_range >= sampling.temperature:
        # The range stops just short of zero, where dividing by it would overflow.
        hottest = sampling.temperature + sampling.temperature_range
        settings["temperature"], settings["temperature_range"] = hottest / 2, hottest / 2.00001
    if sampling.adaptive_target is None:
        settings["adaptive_target"] = -1
    return ffi.new("struct pyllama_sampling *", settings)


@functools.lru_cache(maxsize=8)  # a server's requests tend to share their grammars
def _program(grammar: str, vocabulary: Vocabulary) -> "array[int]":
    from pyllama.core.gbnf import compile_grammar

    return compile_grammar(grammar, vocabulary.find, vocabulary.size)


def _matcher(schema: str, model: Model) -> "JsonMatcher":
    from pyllama.core.json_schema import JsonMatcher, JsonTokenizer

    vocabulary = model._vocabulary
    if vocabulary.json_tokenizer is None:
        vocabulary.json_tokenizer = JsonTokenizer(
            vocabulary.spellings(), vocabulary.control, sorted(vocabulary.endings)
        )
    return JsonMatcher(vocabulary.json_tokenizer, schema)


class Sampler(Handle[Any]):
    """Chooses tokens as `sampling` says, and remembers them. It belongs to one thread.

    `sampling=None` is greedy. The penalties count `prompt` as text already seen.
    """

    def __init__(self, model: Model, sampling: Sampling | None = None, prompt: Tokens = ()) -> None:
        sampling = GREEDY if sampling is None else instance("sampling", sampling, Sampling)
        with instance("model", model, Model).share() as model:
            model._require_tokenizer()
            vocabulary = model._vocabulary
            schema, grammar = sampling.json_schema, sampling.grammar
            matcher = _matcher(schema, model) if isinstance(schema, str) else None
            program = array("i") if grammar is None else _program(grammar, vocabulary)
            if sampling.infill and model.special_tokens.eot is None:
                raise ValueError("infill=True needs a model with an end-of-turn token")
            uses_dry = sampling.dry_multiplier > 0
            breakers = [ffi.new("char[]", b.encode()) for b in sampling.dry_breakers if uses_dry]
            lookback = max(sampling.penalty_last_n, sampling.dry_last_n * uses_dry, 1)
            recent = token_array(prompt)[-lookback:]
            arguments = (
                _native_settings(sampling),
                *(list(sampling.logit_bias), len(sampling.logit_bias)),
                *(breakers, len(breakers)),
                *(ffi.from_buffer("int32_t[]", program), len(program)),
                *(ffi.from_buffer("llama_token[]", recent), len(recent)),
            )
            native = model._with_native(lambda parent: lib.pyllama_sampler_new(parent, *arguments))
            self._begin(native, model, sampling, matcher, [])

    def _begin(
        self,
        native: Any,
        model: Model,
        sampling: Sampling,
        matcher: "JsonMatcher | None",
        accepted: list[int],
    ) -> None:
        self._model = model.share()
        super().__init__(native, lib.pyllama_sampler_free, depends_on=[model])
        self._sampling = sampling
        self._matcher = matcher
        self._accepted = accepted  # kept only for `custom`
        self._last: Token | None = None
        # These settings need Python between the decode and the draw.
        self._in_python = bool(matcher or sampling.custom or sampling.logprobs is not None)

    def close(self) -> None:
        super().close()
        self._model.close()

    @borrows
    def _begin_loan(self, native: Any) -> object:
        return native.raw

    @property
    def sampling(self) -> Sampling:
        return self._sampling

    @property
    def logprobs(self) -> Token | None:
        """The last sampled token with its log-probability, if `sampling.logprobs` is set."""
        return self._last

    @borrows
    def sample(self, native: Any, ctx: "Context", index: int = -1) -> int:
        """Choose from the logits at `index` in the context's last batch, and accept the token."""
        if not hasattr(ctx, "_sample"):  # Context imports this module, so it cannot be named
            raise TypeError(f"ctx must be a Context, not a {type(ctx).__name__}")
        return ctx._sample(self, native, index)

    @borrows
    def sample_logits(self, native: Any, logits: npt.ArrayLike) -> int:
        """Choose from a row of logits of your own, and accept the token."""
        return self._choose(native, self._model._logits_row(logits))

    @borrows
    def accept(self, native: Any, token: int) -> None:
        """Count a token as sampled that was chosen some other way. `sample` does this itself."""
        self._accept(native, integer("token", token, 0, self._model.n_vocab - 1))

    @borrows
    def allowed(self, native: Any) -> npt.NDArray[np.bool_]:
        """For each token, whether the grammar or schema lets it come next."""
        return self._constrained(native, np.zeros(self._model.n_vocab, np.float32)) == 0  # type: ignore[no-any-return]

    @borrows
    def reset(self, native: Any) -> None:
        """Go back to how it was made, random state included."""
        lib.pyllama_sampler_reset(native)
        self._accepted, self._last = [], None
        if self._matcher:
            self._matcher.reset()

    @borrows
    def clone(self, native: Any) -> Self:
        """An independent sampler that would go on to choose the same tokens."""
        if self._sampling.adaptive_target is not None:
            raise ValueError("llama.cpp cannot copy the random state of adaptive_target sampling")
        if self._sampling.mirostat == 1 and not _CLONES_MIROSTAT_1:
            raise ValueError("this llama.cpp cannot copy the state of mirostat=1; use mirostat=2")
        matcher = self._matcher.copy() if self._matcher else None
        twin = type(self).__new__(type(self))
        copy = lib.pyllama_sampler_clone(native)
        twin._begin(copy, self._model, self._sampling, matcher, self._accepted.copy())
        return twin

    def _constrained(self, native: Any, logits: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
        if self._matcher:
            return np.where(self._matcher.allowed(), logits, np.float32(-np.inf))
        logits = logits.copy()
        lib.pyllama_sampler_forbid(native, ffi.from_buffer("float[]", logits.data))
        return logits

    def _choose(self, native: Any, logits: npt.NDArray[np.float32]) -> int:
        custom = self._sampling.custom
        scores = self._constrained(native, logits) if custom or self._matcher else logits
        chosen = None
        if custom:
            candidates = np.empty(len(scores), _CANDIDATE)  # ours, so a kept view is harmless
            candidates["id"], candidates["logit"] = np.arange(len(scores)), scores
            chosen = custom(candidates, _ReadOnly(self._accepted))
            scores = _rescored(candidates, scores)
        if chosen is None:
            token = lib.pyllama_sample_logits(native, ffi.from_buffer("float[]", scores.data))
            self._accept(None, token)
        else:
            token = integer("the token that custom returned", chosen, 0, len(scores) - 1)
            self._accept(native, token)
        if self._sampling.logprobs is not None:
            self._last = describe(token, logits, self._sampling.logprobs)
        return token

    def _accept(self, native: Any, token: int) -> None:
        if self._matcher:
            self._matcher.accept(token)
        if native is not None:
            lib.pyllama_sampler_accept(native, token)
        if self._sampling.custom:
            self._accepted.append(token)


class _ReadOnly(Sequence[int]):
    """A view of a list, because a copy for each token would make long texts quadratic."""

    def __init__(self, items: list[int]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


def _rescored(
    candidates: npt.NDArray[np.void], before: npt.NDArray[np.float32]
) -> npt.NDArray[np.float32]:
    """The candidates' logits by token, even if they were sorted. What was ruled out stays so."""
    ids, logits = candidates["id"], candidates["logit"]
    if ids.shape != before.shape or ids.min() < 0 or ids.max() >= len(before):
        raise ValueError("custom may edit the logits and reorder the candidates, but not their ids")
    if not (logits < np.inf).all():
        raise ValueError("custom left NaN or +inf among the logits; -inf rules a token out")
    scores = np.full_like(before, -np.inf)
    scores[ids] = logits
    scores[before == -np.inf] = -np.inf
    return scores
