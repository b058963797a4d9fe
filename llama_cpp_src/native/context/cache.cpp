#include "context/cache.h"

#include <algorithm>

#include "guard/python_error.h"

namespace pyllama {

Cache::Cache(llama_context * context, const llama_context_params & params,
             size_t max_checkpoint_bytes, bool on_gpu)
    : context(context),
      memory(llama_get_memory(context)),
      window(llama_model_n_swa(llama_get_model(context))),
      recurrent(llama_model_is_recurrent(llama_get_model(context)) ||
                llama_model_is_hybrid(llama_get_model(context))),
      unified(params.kv_unified),
      sequences(llama_n_seq_max(context)),
      checkpoints(this->context, sequences, media,
                  recurrent || window > 0 ? max_checkpoint_bytes : 0, on_gpu),
      swa_full(params.swa_full) {}

void Cache::follow(llama_context * next) {
    context = next;
    memory = next ? llama_get_memory(next) : nullptr;
}

bool Cache::small_window() const {
    return window > 0 && unified && !swa_full &&
           window * sequences.size() + llama_n_ubatch(context) < llama_n_ctx(context);
}

Sequence & Cache::sequence(int32_t seq) {
    if (seq < 0 || size_t(seq) >= sequences.size()) {
        throw PythonError("ValueError", "sequence ", seq, " does not exist: this context has 0 to ",
                          sequences.size() - 1, "; raise n_seq_max for more");
    }
    return sequences[seq];
}

int32_t Cache::length_in_memory(int32_t seq) const {
    return media.length(sequences[seq].tokens, llama_memory_seq_pos_max(memory, seq));
}

// Sets `cached`, and drops all that the record says about the cells past it.
void Cache::set_cached(int32_t seq, int32_t count) {
    Sequence & held = sequences[seq];
    held.cached = count;
    if (count <= held.approximate_from) held.approximate_from = -1;
    held.known_prefix.resize(std::min<size_t>(held.known_prefix.size(), count));
    held.share_at_most(count);
    checkpoints.drop_after(seq, count);
}

bool Cache::can_rewind(int32_t seq, int32_t length) const {
    const llama_pos next = media.position(sequences[seq].tokens, length);
    if (length == 0 || next > llama_memory_seq_pos_max(memory, seq)) return true;
    if (recurrent) return false;
    // llama.cpp agrees to the cut even if the next token's window needs cells that are gone.
    const llama_pos oldest = llama_memory_seq_pos_min(memory, seq);
    return window == 0 || oldest == 0 || oldest + window - 1 <= next;
}

void Cache::rewind(int32_t seq, int32_t length) {
    if (!memory) return;
    const llama_pos next = media.position(sequences[seq].tokens, length);
    const bool cut = length > 0 &&
                     (next > llama_memory_seq_pos_max(memory, seq) ||
                      (can_rewind(seq, length) && llama_memory_seq_rm(memory, seq, next, -1)));
    if (!cut && !rewind_to_checkpoint(seq, length)) llama_memory_seq_rm(memory, seq, -1, -1);
    set_cached(seq, length_in_memory(seq));
}

bool Cache::rewind_to_checkpoint(int32_t seq, int32_t length) {
    const int32_t loaded = checkpoints.load(seq, length);
    return loaded > 0 && cut_to_partial_state(seq, loaded);
}

// Follows the loading of a partial state, which is that of the first `loaded` tokens.
bool Cache::cut_to_partial_state(int32_t seq, int32_t loaded) {
    Sequence & held = sequences[seq];
    // Where the windowed layers are full-size, loading has given the window cells of its own.
    if (window > 0 && !small_window()) held.share_at_most(std::max(loaded - window, 0));
    // The checkpoint did not cover the layers with full attention, which are cut in the usual way.
    return llama_memory_seq_rm(memory, seq, media.position(held.tokens, loaded), -1) &&
           length_in_memory(seq) == loaded;
}

void Cache::truncate(int32_t seq, int32_t length) {
    Sequence & held = sequences[seq];
    if (length >= held.length()) return;
    rewind(seq, length);
    // Edited positions may have gaps. The sequence then goes on from the last one that is left.
    held.tokens.resize(held.replayable() || held.cached == 0 ? length : held.cached);
}

std::vector<uint8_t> Cache::state_before_draft(int32_t seq) {
    if (!recurrent || usable_length(seq) == 0 || !sequences[seq].replayable()) return {};
    return partial_state(context, seq);
}

void Cache::remove_draft(int32_t seq, int32_t length, const std::vector<uint8_t> & before) {
    if (length < sequences[seq].length() && !before.empty()) {
        // A checkpoint that the decode has taken inside a long run is nearer than `before`.
        const int32_t loaded = load_partial_state(context, seq, before) ? length_in_memory(seq) : 0;
        const bool cut = loaded > 0 && loaded >= checkpoints.last_within(seq, length) &&
                         cut_to_partial_state(seq, loaded);
        if (!cut && !rewind_to_checkpoint(seq, length)) llama_memory_seq_rm(memory, seq, -1, -1);
    }
    truncate(seq, length);
}

void Cache::copy(int32_t source, int32_t target, int32_t length) {
    if (source != target && memory) {
        truncate(target, 0);  // a unified cache would merge the two sequences
        if (unified) {
            llama_memory_seq_cp(memory, source, target, -1, -1);
            mark_shared(source);
        } else if (sequences[source].cached > 0) {
            // Here seq_cp would leave the copying to the next decode, and copy unused cells too.
            std::vector<uint8_t> bytes(llama_state_seq_get_size(context, source));
            llama_state_seq_get_data(context, bytes.data(), bytes.size(), source);
            if (!llama_state_seq_set_data(context, bytes.data(), bytes.size(), target)) {
                llama_memory_seq_rm(memory, target, -1, -1);
            }
        }
        sequences[target] = sequences[source];
        checkpoints.copy(source, target);
        set_cached(target, length_in_memory(target));
    }
    truncate(target, length);
    if (source != target) unshare_window(target);
}

// llama.cpp never reuses a cell that two sequences have, even after it has left both windows, so
// shared cells would fill small windowed layers. Reloading gives the sequence its own.
void Cache::unshare_window(int32_t seq) {
    if (sequences[seq].cached > 0 && small_window() &&
        !load_partial_state(context, seq, partial_state(context, seq))) {
        rewind(seq, 0);
    }
}

void Cache::unshare_windows() {
    for (size_t seq = 0; seq < sequences.size(); seq++) {
        if (!sequences[seq].shared.empty()) unshare_window(seq);
    }
}

void Cache::clear() {
    if (memory) llama_memory_clear(memory, /*data=*/recurrent || holds_nan);
    holds_nan = false;
    for (size_t seq = 0; seq < sequences.size(); seq++) set_cached(seq, 0);
}

void Cache::forget_tokens(int32_t seq) {
    Sequence & held = sequences[seq];
    set_cached(seq, llama_memory_seq_pos_max(memory, seq) + 1);
    held.tokens.assign(held.cached, LLAMA_TOKEN_NULL);
    held.known_prefix.clear();
    checkpoints.drop_after(seq, 0);
}

void Cache::mark_shared(int32_t seq) {
    Sequence & held = sequences[seq];
    if (unified && held.own_cells() > 0) held.shared.push_back({next_block++, held.own_cells()});
}

}  // namespace pyllama
