// What Python asks about a context's cache. These calls are quick, so they keep the GIL.
#include <algorithm>

#include "context/context.h"

using namespace pyllama;

int32_t pyllama_query_length(pyllama_context * context, int32_t seq) {
    return context_of(context).cache.sequence(seq).length();
}

int32_t pyllama_query_cached(pyllama_context * context, int32_t seq) {
    return context_of(context).cache.usable_length(seq);
}

void pyllama_query_all_cached(pyllama_context * context, int32_t * lengths) {
    for (int32_t seq = 0; seq < context->n_sequences; seq++) {
        lengths[seq] = context_of(context).cache.usable_length(seq);
    }
}

bool pyllama_query_is_approximate(pyllama_context * context, int32_t seq) {
    return context_of(context).cache.sequence(seq).approximate_from >= 0;
}

const llama_token * pyllama_query_tokens(pyllama_context * context, int32_t seq) {
    const Sequence & held = context_of(context).cache.sequence(seq);
    if (!held.replayable()) {
        throw PythonError("ValueError", "the tokens of sequence ", seq, " are not known, because "
                          "its positions were edited or it was changed through a raw pointer; "
                          "remove the sequence and decode it again, or restore a saved state");
    }
    return held.tokens.data();
}

bool pyllama_query_can_truncate(pyllama_context * context, int32_t seq, int32_t length) {
    Cache & cache = context_of(context).cache;
    return length <= cache.usable_length(seq) && cache.can_rewind(seq, length) &&
           cache.media.round_down(cache.sequences[seq].tokens.data(), length) == length;
}

void pyllama_query_prefixes(pyllama_context * context, const llama_token * tokens, int32_t count,
                            int32_t * lengths) {
    Cache & cache = context_of(context).cache;
    for (int32_t seq = 0; seq < context->n_sequences; seq++) {
        const llama_token * end = tokens + std::min(count, cache.usable_length(seq));
        const llama_token * held = cache.sequences[seq].tokens.data();
        const int32_t common = std::mismatch(tokens, end, held).first - tokens;
        const int32_t length = cache.media.round_down(held, common);
        lengths[seq] =
            cache.can_rewind(seq, length) ? length : cache.checkpoints.last_within(seq, length);
    }
}

int32_t pyllama_query_cells(pyllama_context * context, const int32_t * seqs, size_t count,
                            int32_t prefix_seq, int32_t prefix_length) {
    CellCount cells;
    Cache & cache = context_of(context).cache;
    for (size_t i = 0; i < count; i++) {
        cells.add(cache.sequence(seqs[i]), cache.usable_length(seqs[i]));
    }
    // If `prefix_seq` is among `seqs`, all its cells have been counted already.
    if (std::find(seqs, seqs + count, prefix_seq) == seqs + count) {
        const int32_t length = std::min(prefix_length, cache.usable_length(prefix_seq));
        cells.add(cache.sequences[prefix_seq], length);
    }
    return cells.total;
}

void pyllama_query_add_media(pyllama_context * context, const pyllama_media * media) {
    context_of(context).cache.media.add(media);
}

size_t pyllama_query_drop_unused_media(pyllama_context * context, llama_token * ids) {
    Cache & cache = context_of(context).cache;
    std::unordered_set<llama_token> used;
    for (const Sequence & held : cache.sequences) {
        std::copy_if(held.tokens.begin(), held.tokens.end(), std::inserter(used, used.end()),
                     is_media);
    }
    const std::vector<llama_token> kept = cache.media.keep_only(used);
    return std::copy(kept.begin(), kept.end(), ids) - ids;
}

size_t pyllama_query_reserved_memory(void) { return ReservedMemory::total; }
