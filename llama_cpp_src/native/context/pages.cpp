// Copying a sequence's cache out of the context in parts, and putting such parts together again.
//
// A *page* has the keys and values of a range of tokens, in the layers with full attention. A
// *snapshot* has the rest as it was at one length: a recurrent state, or a sliding window. So the
// cache of 700 tokens might be the pages [0, 512) and [512, 700), and the snapshot at 700.
//
// llama.cpp saves and loads only whole sequences. But in a unified cache a sequence can be given a
// range of another's cells without copying them, so a page goes through an empty `spare` sequence.
#include "guard/guard.h"

#include <algorithm>
#include <cstring>

#include "context/context.h"

namespace pyllama {
namespace {

// Empties the spare sequence again, however the work with it ends.
struct Spare {
    llama_memory_t memory;
    int32_t seq;
    ~Spare() { llama_memory_seq_rm(memory, seq, -1, -1); }
};

PythonError cannot_save() {
    return PythonError("NativeError", "llama.cpp could not write the sequence's cache out");
}

llama_state_seq_flags snapshot_flags(const pyllama_context & context) {
    return context.saves_whole ? 0 : PARTIAL;
}

// A sequence's state ends with its sliding window. This replaces that end by an empty window, and
// returns the new size. `window` and `empty` are the partial states with and without the cells.
size_t without_window(uint8_t * state, size_t size, const std::vector<uint8_t> & window,
                      const std::vector<uint8_t> & empty) {
    const auto [rest, empty_rest] =  // both start with the same header
        std::mismatch(window.begin(), window.end(), empty.begin(), empty.end());
    if (window.size() > size || window.size() < empty.size()) throw cannot_save();
    uint8_t * const end = state + size - (window.end() - rest);
    if (!std::equal(rest, window.end(), end)) throw cannot_save();
    return std::copy(empty_rest, empty.end(), end) - state;
}

}  // namespace

size_t Context::save_page(int32_t seq, int32_t spare_seq, int32_t start, int32_t stop,
                          uint8_t * out, size_t room) {
    const Sequence & held = cache.sequence(seq);
    cache.sequence(spare_seq);  // checks the id
    if (saves_whole) return 0;
    const auto empty = cache.needs_snapshots() ? partial_state(raw, spare_seq)
                                               : std::vector<uint8_t>();
    const Spare spare{cache.memory, spare_seq};
    llama_memory_seq_cp(cache.memory, seq, spare.seq, cache.media.position(held.tokens, start),
                        cache.media.position(held.tokens, stop));
    // A recurrent state is shared whatever the range. Loading an empty one lets go of it.
    if (cache.recurrent && !load_partial_state(raw, spare.seq, empty)) throw cannot_save();
    if (!out) return llama_state_seq_get_size(raw, spare.seq);
    const size_t size = llama_state_seq_get_data(raw, out, room, spare.seq);
    if (size == 0) throw cannot_save();
    return cache.window ? without_window(out, size, partial_state(raw, spare.seq), empty) : size;
}

void Context::load_pages(int32_t seq, int32_t spare_seq, const llama_token * tokens, int32_t count,
                         const pyllama_page * pages, size_t n_pages, const uint8_t * snapshot,
                         size_t snapshot_size) {
    Sequence & held = cache.sequence(seq);
    cache.sequence(spare_seq);  // checks the id
    require_generation();
    std::vector<Entry> unused;
    Entry end{};
    add_entries(unused, seq, tokens, count, 0, end);  // checks the tokens
    logits.forget("a cache was loaded after the last decode; decode again");
    int32_t loaded = saves_whole ? count : held.cached;
    held.tokens.assign(tokens, tokens + count);
    for (size_t i = 0; i < n_pages && pages[i].start == loaded; i++) {
        const Spare spare{cache.memory, spare_seq};
        if (!llama_state_seq_set_data(raw, pages[i].cells, pages[i].size, spare.seq)) break;
        loaded = i + 1 < n_pages ? pages[i + 1].start : count;
        llama_memory_seq_cp(cache.memory, spare.seq, seq, -1,
                            cache.media.position(held.tokens, loaded));
    }
    bool complete = loaded == count;
    if (complete && (saves_whole || cache.needs_snapshots())) {
        complete =
            llama_state_seq_set_data_ext(raw, snapshot, snapshot_size, seq, snapshot_flags(*this));
    }
    if (!complete || cache.length_in_memory(seq) != count) {
        cache.truncate(seq, 0);
        throw PythonError("StateError", "llama.cpp refused a saved cache",
                          Call::current()->logged_errors());
    }
    held.cached = count;
    // Others may want to go on from here too. It is also saved again with the longer text, which
    // keeps it from being forgotten while it is in use.
    if (cache.needs_snapshots()) cache.checkpoints.take(seq, count, Checkpoints::BRANCH);
}

}  // namespace pyllama

using namespace pyllama;

size_t pyllama_memory_save_page(pyllama_context * context, int32_t seq, int32_t spare,
                                int32_t start, int32_t stop, uint8_t * out, size_t room) {
    return context_of(context).save_page(seq, spare, start, stop, out, room);
}

size_t pyllama_query_snapshots(pyllama_context * context, int32_t seq, int32_t * lengths,
                               size_t room) {
    Cache & cache = context_of(context).cache;
    const int32_t cached = cache.usable_length(seq);
    std::vector<int32_t> found;
    if (!context->saves_whole) found = cache.checkpoints.likely_cuts(seq, cached);
    found.push_back(cached);
    return std::copy_n(found.rbegin(), std::min(room, found.size()), lengths) - lengths;
}

size_t pyllama_memory_save_snapshot(pyllama_context * context, int32_t seq, int32_t length,
                                    uint8_t * out, size_t room) {
    Cache & cache = context_of(context).cache;
    if (length == cache.sequence(seq).cached) {
        const llama_state_seq_flags flags = snapshot_flags(*context);
        if (!out) return llama_state_seq_get_size_ext(cache.context, seq, flags);
        const size_t size = llama_state_seq_get_data_ext(cache.context, out, room, seq, flags);
        return size > 0 ? size : throw cannot_save();
    }
    const std::vector<uint8_t> * state = cache.checkpoints.state_at(seq, length);
    if (!state || (out && room < state->size())) throw cannot_save();
    if (out) std::memcpy(out, state->data(), state->size());
    return state->size();
}

void pyllama_memory_load_pages(pyllama_context * context, int32_t seq, int32_t spare,
                               const llama_token * tokens, int32_t count,
                               const pyllama_page * pages, size_t n_pages,
                               const uint8_t * snapshot, size_t snapshot_size) {
    context_of(context).load_pages(seq, spare, tokens, count, pages, n_pages, snapshot,
                                   snapshot_size);
}

void pyllama_query_set_scope(pyllama_context * context, int32_t seq, int64_t scope) {
    context_of(context).cache.sequence(seq).scope = scope;
}

void pyllama_query_expect_branch(pyllama_context * context, int32_t seq, int32_t length) {
    context_of(context).cache.sequence(seq).expected_branch = length;
}
