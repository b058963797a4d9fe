"""A text's hidden states, read from the tensors that llama.cpp's graphs name.

As in transformers, state 0 is the embeddings, state i the output of layer i - 1, and state
`n_layer` the last layer's output after the final norm. llama.cpp has functions for this too, but
only in new versions, and for a fifth of its architectures.
"""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from pyllama._support.checks import Tokens, integer, token_array
from pyllama.core.context.abort import Abort, flag_of
from pyllama.core.context.footprint import check_array_fits
from pyllama.core.context.native import NativeContext
from pyllama.core.context.watch import Array, Parts, Tensors
from pyllama.core.media.chunks import chunks_in
from pyllama.errors import ContextFullError
from pyllama.raw import ffi, lib

# What the architectures call the embeddings, as they are scaled, given positions and normalised.
_EMBEDDINGS = {
    *("embd", "inp_embd", "inp_scaled", "inp_embd_scaled", "inpL", "embedding_output"),
    *("inp_norm", "inp_norm-0", "embd_norm", "emb_norm", "model.embed_tokens", "model.input_embed"),
}
_FINAL = {"result_norm", "result_embd", "result_embd_pooled", "final_norm_out"}
# A layer of these ends in a norm, and its output has no other name.
_BERTS = {"bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2", "jina-bert-v3"}


def hidden_states(
    context: NativeContext, tokens: Tokens, layers: Iterable[int] | None, abort: Abort | None
) -> npt.NDArray[np.float32]:
    model, ids = context.model, token_array(tokens)
    n_layer, n_embd = lib.llama_model_n_layer(model.raw), lib.llama_model_n_embd(model.raw)
    wanted = _layers(layers, n_layer)
    if not model.causal and len(ids) > context.n_ubatch:
        problem = f"this model reads a text at once, and {len(ids)} tokens are past n_ubatch"
        raise ContextFullError(problem, ["shorten it"], ["n_batch and n_ubatch"])
    shape = len(wanted), len(ids), n_embd
    check_array_fits("the hidden states", shape, "ask for fewer layers")
    if needs_outputs := n_layer in wanted:  # llama.cpp finishes only the tokens that get logits
        context.expect_logits(min(len(ids), context.n_ubatch))
    if chunks := chunks_in(tokens):
        context.add_media(chunks, flag_of(abort))

    names = {layer: _names(layer, n_layer, model.architecture) for layer in wanted}
    with context.watchers.adding(Tensors(set().union(*names.values()).__contains__)) as tensors:
        context.notice_watchers()
        source = ffi.from_buffer("llama_token[]", ids)
        lib.pyllama_run_aside(context.pointer, source, len(ids), needs_outputs, flag_of(abort))

    states = np.empty(shape, np.float32)
    for layer, candidates in names.items():
        parts = [_take(graph, candidates, layer == n_layer) for graph in tensors.decodes]
        fit = all(part.shape[1:] == (n_embd,) for part in parts)
        if not fit or sum(map(len, parts)) != len(ids):
            raise ValueError(
                f"llama.cpp's graph for {model.architecture} does not give the hidden state "
                f"{layer} of these tokens; leave it out of layers, or use watch()"
            )
        states[[each == layer for each in wanted]] = np.concatenate(parts)
    return states


def _take(graph: Parts, candidates: set[str], is_final: bool) -> Array:
    """Take a state out of one micro-batch's tensors, so that not all are in memory twice."""
    # Names are in the graph's order. We want a layer's input after all that is done to it, and the
    # final state before it is pooled.
    found = [graph.pop(name)[0] for name in list(graph) if name in candidates]
    return found[0 if is_final else -1] if found else np.empty(0)


def _names(layer: int, n_layer: int, architecture: str | None) -> set[str]:
    if layer in (0, n_layer):
        return _FINAL if layer else _EMBEDDINGS
    if architecture in _BERTS:
        return {f"norm_wb-{layer - 1}"}
    # Some vision models add more of a picture's embeddings between layers.
    return {f"l_out-{layer - 1}", f"deepstack_out-{layer - 1}", f"deepstack_in-{layer}"}


def _layers(layers: Iterable[int] | None, n_layer: int) -> list[int]:
    if layers is None:
        return list(range(n_layer))
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of numbers, such as [{layers!r:.20}]")
    return [integer("a layer", each, -n_layer - 1, n_layer) % (n_layer + 1) for each in layers]
