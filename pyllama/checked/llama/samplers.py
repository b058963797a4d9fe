"""What llama.cpp asserts or throws about samplers, checked beforehand."""

import array
import functools
import math
from typing import Any

from pyllama.checked.api import Api
from pyllama.checked.pointee import Owned

_SELECTING = {"greedy", "dist", "mirostat", "mirostat-v2", "adaptive-p"}

# A sampler's kind is the name of its table of functions, whose address is the key. The name of a
# program's own sampler could be anything, and asking for it would run the program's code.
_kinds: dict[int | None, str] = {}


# Replaced whenever any chain changes, since that chain may be a stage of another.
_generation = object()


def note_change() -> None:
    global _generation
    _generation = object()


def note_custom(api: Api, interface: Any) -> None:
    _kinds[api.address(interface)] = "custom"


def kind_of(api: Api, sampler: Any) -> str:
    key = api.address(sampler[0].iface)
    if key not in _kinds:
        name = api.text(api.lib.llama_sampler_name(sampler)).decode(errors="replace")
        # A sampler whose settings leave it nothing to do is named "?top-k", and all share a table.
        _kinds[key] = "nothing" if name.startswith("?") else name.lstrip("+-")
    return _kinds[key]


def stages(api: Api, sampler: Any) -> list[tuple[str, Any]]:
    """The kind and the pointer of each sampler in a chain, in order and at any depth."""
    if (kind := kind_of(api, sampler)) != "chain":
        return [] if kind == "nothing" else [(kind, sampler)]
    get, count = api.lib.llama_sampler_chain_get, api.lib.llama_sampler_chain_n(sampler)
    return [stage for index in range(count) for stage in stages(api, get(sampler, index))]


def inherit_vocabulary(api: Api, sampler: Any, source: Any) -> None:
    """A chain or a clone takes no more tokens than the grammar in it does."""
    if sampler and (size := api.notes(source).get("n_vocab")):
        notes = api.notes(sampler)
        notes["n_vocab"] = min(size, notes.get("n_vocab", size))


def can_clone(api: Api, sampler: Any) -> bool:
    return all(it[0].iface[0].clone or not it[0].ctx for _, it in stages(api, sampler))


def note_table(api: Api, sampler: Any) -> None:
    """Record the table of functions of a new sampler that llama.cpp can copy, for `is_alike`."""
    if sampler and kind_of(api, sampler) != "custom":
        api.notes(sampler)["table"] = api.address(sampler[0].iface)


def is_alike(api: Api, one: Any, other: Any) -> bool:
    """Whether two samplers are of one kind, and, if they are chains, have the same stages."""
    if api.address(one[0].iface) != api.address(other[0].iface):
        return False
    if kind_of(api, one) != "chain":
        return bool(one[0].iface[0].clone or not one[0].ctx)
    get, count = api.lib.llama_sampler_chain_get, api.lib.llama_sampler_chain_n
    pairs = ((get(one, index), get(other, index)) for index in range(count(one)))
    return count(one) == count(other) and all(is_alike(api, *pair) for pair in pairs)


def backend_problem(api: Api, sampler: Any) -> str | None:
    """For a sampler that a context is to run on its back end."""
    if sampler and kind_of(api, sampler) != "chain":
        return "a context takes only a chain; add this sampler to one"
    if sampler and api.notes(sampler).get("is_on_backend"):
        return "this chain was given to a context before; make a new one"
    return None


def note_on_backend(api: Api, sampler: Any) -> None:
    if sampler and api.lib.llama_sampler_chain_n(sampler):
        api.notes(sampler)["is_on_backend"] = True
        note_change()


def candidates_problem(api: Api, sampler: Any, pointer: Any) -> str | None:
    candidates = api.first(pointer)
    if not candidates.size:
        return "there are no candidates"
    if size := api.notes(sampler).get("n_vocab"):
        ids = api.read(None, candidates.data, candidates.size * 12).cast("i")[::3].tolist()
        if min(ids) < 0 or max(ids) >= size:
            return f"the candidates' ids are {min(ids)} to {max(ids)}, of a vocabulary of {size}"
    return None


def token_problem(api: Api, sampler: Any, token: int) -> str | None:
    """A grammar throws if it is to accept a token that it forbids, and is broken afterwards."""
    if not (size := api.notes(sampler).get("n_vocab")):
        return f"token is {token}" if token < 0 else None
    if not 0 <= token < size:
        return f"token is {token}, and the vocabulary has {size} tokens"
    for kind, stage in stages(api, sampler):
        if kind == "grammar":
            candidates, _ = _apply(api, stage, array.array("i", [token, 0, 0]))
            if candidates[0].data[0].logit == -math.inf:
                return (
                    f"the grammar forbids the token {token} here. Accept a token only once, which "
                    "llama_sampler_sample does itself, and put the grammar first in its chain"
                )
    return None


def _apply(api: Api, sampler: Any, words: "array.array[int]") -> tuple[Any, Any]:
    """Apply a sampler to `llama_token_data` items, each of which is three of `words`."""
    data = api.array("llama_token_data", words)
    candidates = api.scratch("llama_token_data_array")
    candidates[0].data, candidates[0].size, candidates[0].selected = data, len(data), -1
    api.lib.llama_sampler_apply(sampler, candidates)
    return candidates, data


@functools.lru_cache(2)
def _blank_candidates(n_vocab: int) -> "array.array[int]":
    words = array.array("i", bytes(12 * n_vocab))
    words[0::3] = array.array("i", range(n_vocab))
    return words


def sample(api: Api, sampler: Any, ctx: Any, index: int) -> int:
    """`llama_sampler_sample`, which ends the process if no token that it may accept is selected."""
    lib, pointee = api.lib, api.pointee(sampler)
    # Most calls are of a chain that was found plain before, on logits that nobody has a copy of.
    if (
        pointee
        and pointee.notes.get("plain") == (_generation, id(pointee))
        and "copies" not in api.notes(ctx)
        and lib.llama_get_logits_ith(ctx, index)
    ):
        return lib.llama_sampler_sample(sampler, ctx, index)  # type: ignore[no-any-return]
    generation, kinds = _generation, [kind for kind, _ in stages(api, sampler)]
    n_vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(lib.llama_get_model(ctx)))
    if n_vocab > api.notes(sampler).get("n_vocab", n_vocab):
        raise ValueError(f"{api.function}: the sampler is for a model with a smaller vocabulary")
    if lib.llama_get_sampled_token_ith(ctx, index) != lib.LLAMA_TOKEN_NULL:
        return int(lib.llama_sampler_sample(sampler, ctx, index))
    if not (pointer := lib.llama_get_logits_ith(ctx, index)):
        raise ValueError(
            f"{api.function}: the last decode, if there was one, gave no logits at index {index}; "
            "decode a batch that asks for them"
        )
    if _SELECTING.isdisjoint(kinds) and "custom" not in kinds:
        raise ValueError(f"{api.function}: {_NO_SELECTION}")
    if lib.llama_get_sampled_logits_ith(ctx, index):  # A back end has cut the candidates down.
        api.read(ctx, pointer, 4 * lib.llama_get_sampled_logits_count_ith(ctx, index))
        return int(lib.llama_sampler_sample(sampler, ctx, index))
    logits = api.read(ctx, pointer, 4 * n_vocab)
    is_plain = {"custom", "grammar"}.isdisjoint(kinds) and kinds[-1] in _SELECTING
    if is_plain and not api.notes(sampler).get("is_on_backend"):
        # A borrowed chain can change unseen, and a part has the notes of its holder.
        if isinstance(pointee, Owned) and "n_vocab" not in pointee.notes:
            pointee.notes["plain"] = generation, id(pointee)
        return int(lib.llama_sampler_sample(sampler, ctx, index))

    # Only running this chain tells what it selects. So do C's steps, with checks between them.
    words, bits = _blank_candidates(n_vocab)[:], array.array("i")
    bits.frombytes(logits)
    words[1::3] = bits
    candidates, _ = _apply(api, sampler, words)
    if not 0 <= candidates[0].selected < candidates[0].size:
        raise ValueError(f"{api.function}: {_NO_SELECTION}")
    token: int = candidates[0].data[candidates[0].selected].id
    if problem := token_problem(api, sampler, token):
        raise ValueError(f"{api.function}: {problem}")
    lib.llama_sampler_accept(sampler, token)
    return token


_NO_SELECTION = "the sampler selects no token; end its chain with a greedy or a dist sampler"
