// Editing sequences, with the cache following where it can.
#include "guard/guard.h"

#include <algorithm>

#include "context/context.h"

namespace pyllama {
namespace {

constexpr const char * EDITED = "the context was edited after the last decode; decode again";

}  // namespace

Sequence & Context::sequence(int32_t seq) {
    if (seq < 0 || size_t(seq) >= sequences.size()) {
        throw PythonError("ValueError", "sequence ", seq, " does not exist: this context has 0 to ",
                      sequences.size() - 1, "; raise n_seq_max for more");
    }
    return sequences[seq];
}

int32_t Context::cache_length(int32_t seq) const {
    return media.length(sequences[seq].tokens, llama_memory_seq_pos_max(memory, seq));
}

// Whether the cache can serve the first `length` tokens once the rest is cut off.
bool Context::can_rewind(int32_t seq, int32_t length) {
    const llama_pos next = media.position(sequences[seq].tokens, length);
    if (length == 0 || next > llama_memory_seq_pos_max(memory, seq)) return true;
    if (recurrent) return false;
    const llama_pos oldest = llama_memory_seq_pos_min(memory, seq);
    return window == 0 || oldest == 0 || oldest + window - 1 <= next;
}

void Context::rewind(int32_t seq, int32_t length) {
    Sequence & held = sequences[seq];
    if (!memory) return;
    const llama_pos next = media.position(held.tokens, length);
    const bool cut = length > 0 &&
                     (next > llama_memory_seq_pos_max(memory, seq) ||
                      (can_rewind(seq, length) && llama_memory_seq_rm(memory, seq, next, -1)));
    if (!cut && !rewind_to_checkpoint(seq, length)) llama_memory_seq_rm(memory, seq, -1, -1);
    held.set_cached(cache_length(seq));
}

void Context::drop_caches() {
    if (memory) llama_memory_clear(memory, recurrent || holds_nan);
    holds_nan = false;
    put_off = -1;
    for (Sequence & held : sequences) held.set_cached(0);
    forget_logits(EDITED);
}

void Context::truncate(int32_t seq, int32_t length) {
    Sequence & held = sequences[seq];
    if (length >= held.length()) return;
    rewind(seq, length);
    // Edited positions may have gaps, and then the sequence goes on from the last that is left.
    held.tokens.resize(held.replayable() || held.cached == 0 ? length : held.cached);
}

// llama.cpp puts off shifting keys and planning graphs until its next decode. That one might be
// aborted, or come after a save, so a spare token is decoded now, with no way to interrupt it.
void Context::flush(int32_t seq) {
    const int32_t cached = sequences[seq].cached;
    const llama_pos next = media.position(sequences[seq].tokens, cached);
    const Entry spare{0, std::min(next, max_position - 1), seq, true};
    replans = true;
    try {
        compute(&spare, 1, has_encoder && !encoded, false);
    } catch (const PythonError & error) {
        // A full cache is found full only after the work that was put off.
        if (error.python_type != std::string_view("ContextFullError")) throw;
    }
    rewind(seq, cached);
    forget_logits(EDITED);
}

bool Context::can_shift(int32_t seq) {
    // Shared cells would move for the other sequence too, and a window may need what is gone.
    const Sequence & held = sequences[seq];
    return keys_can_shift && held.shared.empty() &&
           media.position(held.tokens, held.length()) == held.length() &&
           (window == 0 || llama_memory_seq_pos_min(memory, seq) <= 0);
}

void Context::remove(int32_t seq, int32_t start, int32_t stop, bool approximate) {
    Sequence & held = sequence(seq);
    stop = std::min(stop, held.length());
    if (start >= stop) return;
    for (const int32_t edge : {start, stop}) media.refuse_cut(held.tokens, edge);
    const bool shifts = approximate && stop < held.cached && can_shift(seq);
    if (stop < held.length() && !shifts && !held.replayable()) {
        throw PythonError("ValueError", "the positions of sequence ", seq, " were edited, so what "
                      "follows the removed range cannot be replayed; pass approximate=True");
    }
    forget_logits(EDITED);
    if (stop == held.length()) return truncate(seq, start);
    if (!shifts) rewind(seq, start);
    held.tokens.erase(held.tokens.begin() + start, held.tokens.begin() + stop);
    if (!shifts) return;
    llama_memory_seq_rm(memory, seq, start, stop);
    llama_memory_seq_add(memory, seq, stop, -1, start - stop);
    held.cached -= stop - start;
    if (held.approximate_from < 0 || start < held.approximate_from) held.approximate_from = start;
    held.known_prefix.clear();
    held.drop_checkpoints_after(start);
    flush(seq);
}

void Context::copy(int32_t source, int32_t target, int32_t length) {
    Sequence & from = sequence(source);
    Sequence & to = sequence(target);
    media.refuse_cut(from.tokens, length);
    finish_raw_edits();
    forget_logits(EDITED);
    if (source != target && memory) {
        truncate(target, 0);
        if (unified) {
            llama_memory_seq_cp(memory, source, target, -1, -1);
            mark_shared(source);
        } else if (from.cached > 0) {
            // seq_cp would put the copying off until the next decode, and copy unused cells too.
            std::vector<uint8_t> bytes(llama_state_seq_get_size(raw, source));
            llama_state_seq_get_data(raw, bytes.data(), bytes.size(), source);
            if (!llama_state_seq_set_data(raw, bytes.data(), bytes.size(), target)) {
                llama_memory_seq_rm(memory, target, -1, -1);
            }
        }
        to = from;
        to.set_cached(cache_length(target));
    }
    truncate(target, length);
    // llama.cpp reuses no cell that two sequences have, so shared ones would fill a small cache.
    if (small_window && source != target && to.cached > 0 &&
        !load_partial_state(target, partial_state(target))) {
        rewind(target, 0);
    }
}

void Context::shift(int32_t seq, int32_t start, int32_t stop, int32_t delta, int32_t divisor) {
    const Sequence & held = sequence(seq);
    stop = std::min(stop, held.length());
    if (start >= stop || (delta == 0 && divisor == 1)) return;
    if (!can_shift(seq) || held.cached < held.length()) {
        throw PythonError("ValueError", "the positions of sequence ", seq, " cannot be edited: that "
                      "needs a RoPE model, f16 or f32 keys, the whole sequence in its cache, and "
                      "no cells shared through copy()");
    }
    if (int64_t(start) + delta < 0 || int64_t(stop) + delta >= max_position) {
        throw PythonError("ValueError", "a shift of ", delta, " moves positions outside 0 to ",
                      max_position - 1);
    }
    llama_memory_seq_add(memory, seq, start, stop, delta);
    llama_memory_seq_div(memory, seq, start, stop, divisor);
    adopt_positions(seq);
    flush(seq);
}

// Takes llama.cpp's word for where the sequence ends. Its tokens no longer describe its cache.
void Context::adopt_positions(int32_t seq) {
    Sequence & held = sequences[seq];
    held.set_cached(llama_memory_seq_pos_max(memory, seq) + 1);
    held.tokens.assign(held.cached, LLAMA_TOKEN_NULL);
    held.known_prefix.clear();
    held.checkpoints.clear();
    forget_logits(EDITED);
}

void Context::restore(int32_t seq, const llama_token * tokens, int32_t count, const uint8_t * cache,
                      size_t size) {
    Sequence & held = sequence(seq);
    require_generation();
    if (count > max_length) {
        throw PythonError("ContextFullError", "the state has ", count, " tokens, and the context has "
                      "room for ", max_length, "; save a shorter one", or_raise_n_ctx());
    }
    std::vector<Entry> checked;
    Entry end{};
    add_entries(checked, seq, tokens, count, 0, end);
    finish_raw_edits();
    forget_logits(EDITED);
    truncate(seq, 0);
    held.tokens.assign(tokens, tokens + count);
    const bool loaded = size > 0 && llama_state_seq_set_data(raw, cache, size, seq) == size &&
                        cache_length(seq) <= count &&
                        media.uncut(tokens, cache_length(seq)) == cache_length(seq);
    rewind(seq, loaded ? count : 0);
}

void Context::set_adapters(llama_adapter_lora ** adapters, float * scales, size_t count,
                           bool keep_caches) {
    llama_set_adapters_lora(raw, adapters, count, scales);
    replans = true;
    if (keep_caches) return;
    raw_adapters = false;
    last_raw_saves.clear();
    drop_caches();
    if (has_encoder) truncate(0, 0);
    encoded = false;
    flush(0);
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_memory_remove(pyllama_context * context, int32_t seq, int32_t start, int32_t stop,
                           bool approximate) {
    context_of(context).remove(seq, start, stop, approximate);
}

bool pyllama_query_is_approximate(pyllama_context * context, int32_t seq) {
    return context_of(context).sequence(seq).approximate_from >= 0;
}

void pyllama_memory_copy(pyllama_context * context, int32_t source, int32_t target,
                         int32_t length) {
    context_of(context).copy(source, target, length);
}

void pyllama_memory_shift(pyllama_context * context, int32_t seq, int32_t start, int32_t stop,
                          int32_t delta, int32_t divisor) {
    context_of(context).shift(seq, start, stop, delta, divisor);
}

void pyllama_memory_restore(pyllama_context * context, int32_t seq, const llama_token * tokens,
                            int32_t count, const uint8_t * cache, size_t size) {
    context_of(context).restore(seq, tokens, count, cache, size);
}

void pyllama_context_set_adapters(pyllama_context * context, llama_adapter_lora ** adapters,
                                  float * scales, size_t count, bool keep_caches) {
    context_of(context).set_adapters(adapters, scales, count, keep_caches);
}
