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
from pyllama.core.context.watch import Tensors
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

    output = "norm_wb" if model.architecture in _BERTS else "l_out"
    names = {layer: {f"{output}-{layer - 1}"} for layer in wanted}
    names |= {
        layer: each for layer, each in ((0, _EMBEDDINGS), (n_layer, _FINAL)) if layer in names
    }
    with context.watching(Tensors(set().union(*names.values()).__contains__)) as tensors:
        source = ffi.from_buffer("llama_token[]", ids)
        lib.pyllama_run_aside(context.pointer, source, len(ids), needs_outputs, flag_of(abort))

    states = np.empty(shape, np.float32)
    for layer, candidates in names.items():
        # Names are in the graph's order. We want the embeddings after all that is done to them,
        # and the final state before it is pooled.
        found = [name for name in tensors if name in candidates]
        name = found[-1 if layer == 0 else 0] if found else None
        if name is None or (rows := tensors[name]).shape != shape[1:]:
            raise ValueError(
                f"llama.cpp's graph for {model.architecture} does not give the hidden state "
                f"{layer} of these tokens; leave it out of layers, or use watch()"
            )
        states[[each == layer for each in wanted]] = rows
        del tensors.parts[name]  # so that all states are never in memory twice
    return states


def _layers(layers: Iterable[int] | None, n_layer: int) -> list[int]:
    if layers is None:
        return list(range(n_layer))
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of numbers, such as [{layers!r:.20}]")
    return [integer("a layer", each, -n_layer - 1, n_layer) % (n_layer + 1) for each in layers]
