"""What llama.cpp asserts or throws about samplers, checked beforehand."""

import array
import functools
import math
import re
from typing import Any, NamedTuple

from pyllama.checked.api import Api
from pyllama.checked.pointee import Owned

_SELECTING = {"greedy", "dist", "mirostat", "mirostat-v2", "adaptive-p"}
_KNOWN = {*_SELECTING, "chain", "grammar", "infill", "penalties", "dry", "logit-bias", "xtc"}
_KNOWN |= {"top-k", "top-p", "min-p", "typical", "top-n-sigma", "temp", "temp-ext"}
_NO_SELECTION = "the sampler selects no token; end its chain with a greedy or a dist sampler"

# A sampler's kind is the name of its table of functions, whose address is the key. A table that is
# not llama.cpp's, or that a later version has added, has the kind "custom".
_kinds: dict[int | None, str] = {}
# Replaced whenever any chain changes, since that chain may be a stage of another.
_generation = object()


class _Plan(NamedTuple):
    """What a sampler does, as far as it can be told without running it."""

    generation: object
    kinds: frozenset[str]
    n_vocab: float
    """How many tokens its grammars know. Infinite if it has none."""
    is_plain: bool
    """Whether it is sure to select a token, and to accept that one."""


def note_change() -> None:
    global _generation
    _generation = object()


def note_custom(api: Api, interface: Any) -> None:
    _kinds[api.address(interface)] = "custom"


def kind_of(api: Api, sampler: Any) -> str:
    key = api.address(interface := sampler[0].iface)
    if key not in _kinds:
        name = api.text(api.lib.llama_sampler_name(sampler)) if interface[0].name else b""
        kind = name.decode(errors="replace").lstrip("+-")
        # A sampler whose settings leave it nothing to do is named "?top-k", and all share a table.
        _kinds[key] = "nothing" if kind.startswith("?") else kind if kind in _KNOWN else "custom"
    return _kinds[key]


def _stages(api: Api, sampler: Any) -> list[tuple[str, Any]]:
    """The kind and the pointer of each sampler in a chain, in order and at any depth."""
    if (kind := kind_of(api, sampler)) != "chain":
        return [] if kind == "nothing" else [(kind, sampler)]
    get, count = api.lib.llama_sampler_chain_get, api.lib.llama_sampler_chain_n(sampler)
    return [stage for index in range(count) for stage in _stages(api, get(sampler, index))]


def _all_notes(api: Api, sampler: Any) -> list[dict[str, Any]]:
    return [api.notes(sampler), *(api.notes(stage) for _, stage in _stages(api, sampler))]


def _plan_of(api: Api, sampler: Any) -> _Plan:
    # Only the program's own sampler has notes to itself, and changes by checked calls alone.
    pointee, generation = api.pointee(sampler), _generation
    cache = pointee.notes if isinstance(pointee, Owned) else {}
    if (plan := cache.get("plan")) and plan.generation is generation:
        return plan  # type: ignore[no-any-return]
    kinds, notes = [kind for kind, _ in _stages(api, sampler)], _all_notes(api, sampler)
    is_plain = bool(kinds) and kinds[-1] in _SELECTING and {"custom", "grammar"}.isdisjoint(kinds)
    n_vocab = min(each.get("n_vocab", math.inf) for each in notes)
    is_plain &= n_vocab == math.inf and not any(each.get("is_on_backend") for each in notes)
    cache["plan"] = plan = _Plan(generation, frozenset(kinds), n_vocab, is_plain)
    return plan


def inherit(api: Api, sampler: Any, source: Any) -> None:
    """A clone or a copy has the limits of its source, whose stages' notes it cannot reach."""
    if sampler and (pointee := api.pointee(sampler)):
        for notes in _all_notes(api, source):
            if "n_vocab" in notes:
                size = min(notes["n_vocab"], pointee.notes.get("n_vocab", math.inf))
                pointee.notes["n_vocab"] = size
            if notes.get("not_for_backend"):
                pointee.notes["not_for_backend"] = notes["not_for_backend"]
        if original := api.pointee(source):
            pointee.dependencies.add(original.dependencies.all())
        note_change()


def can_clone(api: Api, sampler: Any) -> bool:
    return all(it[0].iface[0].clone or not it[0].ctx for _, it in _stages(api, sampler))


def note_table(api: Api, sampler: Any) -> None:
    """Record the table of a new sampler that points to nothing else, which is safe to copy."""
    if sampler and kind_of(api, sampler) not in ("custom", "grammar", "infill", "logit-bias"):
        api.notes(sampler)["table"] = api.address(sampler[0].iface)


def copy(api: Api, source: Any, target: Any) -> None:
    if not _is_alike(api, source, target):
        raise ValueError(f"{api.function}: the two samplers are not of one kind, stage for stage")
    api.lib.llama_sampler_copy(source, target)
    inherit(api, target, source)


def _is_alike(api: Api, one: Any, other: Any) -> bool:
    """Whether two samplers are of one kind, and, if they are chains, have the same stages."""
    if api.address(one[0].iface) != api.address(other[0].iface):
        return False
    if kind_of(api, one) != "chain":
        return can_clone(api, one)
    get, count = api.lib.llama_sampler_chain_get, api.lib.llama_sampler_chain_n
    pairs = ((get(one, index), get(other, index)) for index in range(count(one)))
    return count(one) == count(other) and all(_is_alike(api, *pair) for pair in pairs)


def pattern_problem(api: Api, patterns: Any, count: int) -> str | None:
    """C++ throws on a bad trigger. Python's dialect finds most of those, and has a few more."""
    for pattern in map(api.text, api.items(patterns, count)):
        if re.search(rb"(?<![\\\[])\(\?[^:=!]", pattern):
            return f"the trigger {pattern!r} has a (? group that C++ lacks; use (?: (?= or (?!"
        try:
            re.compile(re.sub(rb"\\[a-zA-Z]|\[\^?\]", b"a", pattern))
        except re.error as error:
            return f"the trigger {pattern!r} is no regular expression: {error.msg}"
    return None


def backend_problem(api: Api, sampler: Any) -> str | None:
    """For a sampler that a context is to run on its back end."""
    if not sampler:
        return None
    if api.is_freed(sampler):
        return "this sampler is freed; make a new one"
    if kind_of(api, sampler) != "chain":
        return "a context takes only a chain; add this sampler to one"
    if "grammar" in [kind for kind, _ in _stages(api, sampler)][1:]:
        return "a grammar must come first in its chain"
    for notes in _all_notes(api, sampler):
        if notes.get("is_on_backend"):
            return "this chain or a stage of it was given to a context before; make a new one"
        if problem := notes.get("not_for_backend"):
            return str(problem)
    return None


def note_on_backend(api: Api, sampler: Any) -> None:
    if sampler and api.lib.llama_sampler_chain_n(sampler):
        for notes in _all_notes(api, sampler):
            notes["is_on_backend"] = True
        note_change()


def candidates_problem(api: Api, sampler: Any, pointer: Any) -> str | None:
    candidates, plan = api.first(pointer), _plan_of(api, sampler)
    if not candidates.size:
        return None if plan.kinds <= {"dist", "greedy", "custom"} else "there are no candidates"
    if plan.n_vocab < math.inf:
        ids = api.read(None, candidates.data, candidates.size * 12).cast("i")[::3].tolist()
        if min(ids) < 0 or max(ids) >= plan.n_vocab:
            return f"the ids are {min(ids)} to {max(ids)}, of a vocabulary of {plan.n_vocab}"
    return None


def token_problem(api: Api, sampler: Any, token: int) -> str | None:
    """A grammar throws if it is to accept a token that it forbids, and is broken afterwards."""
    plan = _plan_of(api, sampler)
    if token >= plan.n_vocab or (token < 0 and plan.kinds & {"grammar", "adaptive-p"}):
        return f"token is {token}, which is outside the vocabulary"
    for kind, stage in _stages(api, sampler) if "grammar" in plan.kinds else ():
        if kind == "grammar":
            candidates, data = _candidates(api, array.array("i", [token, 0, 0]))
            api.lib.llama_sampler_apply(stage, candidates)
            if data[0].logit == -math.inf:
                return (
                    f"the grammar forbids the token {token} here. Accept a token only once, which "
                    "llama_sampler_sample does itself, and put the grammar first in its chain"
                )
    return None


def _candidates(api: Api, words: "array.array[int]") -> tuple[Any, Any]:
    """A `llama_token_data_array`, and its items, each of which is three of `words`."""
    data, candidates = api.array("llama_token_data", words), api.scratch("llama_token_data_array")
    candidates[0].data, candidates[0].size, candidates[0].selected = data, len(data), -1
    return candidates, data


@functools.lru_cache(2)
def _blank_candidates(n_vocab: int) -> "array.array[int]":
    words = array.array("i", bytes(12 * n_vocab))
    words[0::3] = array.array("i", range(n_vocab))
    return words


def sample(api: Api, sampler: Any, ctx: Any, index: int) -> Any:
    """`llama_sampler_sample`, which ends the process if no token that it may accept is selected."""
    lib, plan = api.lib, _plan_of(api, sampler)
    if plan.is_plain and "copies" not in api.notes(ctx) and lib.llama_get_logits_ith(ctx, index):
        return lib.llama_sampler_sample(sampler, ctx, index)
    n_vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(lib.llama_get_model(ctx)))
    if n_vocab > plan.n_vocab:
        raise ValueError(f"{api.function}: the sampler is for a model with a smaller vocabulary")
    if (token := lib.llama_get_sampled_token_ith(ctx, index)) != lib.LLAMA_TOKEN_NULL:
        return _accept(api, sampler, token)  # The back end has sampled it.
    if not (pointer := lib.llama_get_logits_ith(ctx, index)):
        raise ValueError(
            f"{api.function}: the last decode, if there was one, gave no logits at index {index}; "
            "decode a batch that asks for them"
        )
    if plan.kinds.isdisjoint({*_SELECTING, "custom"}):
        raise ValueError(f"{api.function}: {_NO_SELECTION}")
    is_cut_down = bool(lib.llama_get_sampled_logits_ith(ctx, index))  # by the back end
    count = lib.llama_get_sampled_logits_count_ith(ctx, index) if is_cut_down else n_vocab
    logits = api.read(ctx, pointer, 4 * count)
    if plan.is_plain or is_cut_down:
        return lib.llama_sampler_sample(sampler, ctx, index)
    return _accept(api, sampler, _select(api, sampler, plan, logits))


def _select(api: Api, sampler: Any, plan: _Plan, logits: memoryview) -> int:
    """Only running this sampler tells what it selects. So do C's steps, with checks between."""
    words, bits = _blank_candidates(len(logits) // 4)[:], array.array("i")
    bits.frombytes(logits)
    words[1::3] = bits
    pointer, _data = _candidates(api, words)
    candidates = pointer[0]
    # A stage of the program's own may leave no candidates, on which the next would assert.
    for stage in [it for _, it in _stages(api, sampler)] if "custom" in plan.kinds else [sampler]:
        if candidates.size:
            api.lib.llama_sampler_apply(stage, pointer)
    if not 0 <= candidates.selected < candidates.size:
        raise ValueError(f"{api.function}: {_NO_SELECTION}")
    return int(candidates.data[candidates.selected].id)


def _accept(api: Api, sampler: Any, token: int) -> int:
    if problem := token_problem(api, sampler, token):
        raise ValueError(f"{api.function}: {problem}")
    api.lib.llama_sampler_accept(sampler, token)
    return token
