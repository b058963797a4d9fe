// What the cache holds. These calls are quick, and so keep the GIL.
#include "guard/guard.h"

#include "context/context.h"

using namespace pyllama;

int32_t pyllama_query_length(pyllama_context * context, int32_t seq) {
    return context_of(context).sequence(seq).length();
}

int32_t pyllama_query_cached(pyllama_context * context, int32_t seq) {
    return context_of(context).cached(seq);
}

void pyllama_query_all_cached(pyllama_context * context, int32_t * lengths) {
    for (int32_t seq = 0; seq < context->n_sequences; seq++) {
        lengths[seq] = context_of(context).cached(seq);
    }
}

const llama_token * pyllama_query_tokens(pyllama_context * context, int32_t seq) {
    const Sequence & held = context_of(context).sequence(seq);
    if (!held.replayable()) {
        throw PythonError("ValueError", "the tokens of sequence ", seq, " are not known, because its "
                      "positions were edited or it was changed through a raw pointer; remove the "
                      "sequence and decode it again, or restore a saved state");
    }
    return held.tokens.data();
}

bool pyllama_query_can_truncate(pyllama_context * head, int32_t seq, int32_t length) {
    Context & context = context_of(head);
    return length <= context.cached(seq) && context.can_rewind(seq, length) &&
           context.media.uncut(context.sequence(seq).tokens.data(), length) == length;
}

void pyllama_query_prefixes(pyllama_context * head, const llama_token * tokens, int32_t count,
                            int32_t * lengths) {
    Context & context = context_of(head);
    for (int32_t seq = 0; seq < context.n_sequences; seq++) {
        const llama_token * end = tokens + std::min(count, context.cached(seq));
        const llama_token * held = context.sequence(seq).tokens.data();
        const int32_t length = context.media.uncut(held, std::mismatch(tokens, end, held).first - tokens);
        const Checkpoint * checkpoint = context.sequence(seq).checkpoint_before(length);
        lengths[seq] = context.can_rewind(seq, length) ? length : checkpoint ? checkpoint->length : 0;
    }
}

int32_t pyllama_query_cells(pyllama_context * head, const int32_t * seqs, size_t count,
                            int32_t prefix_seq, int32_t prefix_length) {
    CellCount cells;
    Context & context = context_of(head);
    for (size_t i = 0; i < count; i++) cells.add(context.sequence(seqs[i]), context.cached(seqs[i]));
    // Its own cells are counted already if it is among those.
    if (std::find(seqs, seqs + count, prefix_seq) == seqs + count) {
        cells.add(context.sequence(prefix_seq), std::min(prefix_length, context.cached(prefix_seq)));
    }
    return cells.total;
}
