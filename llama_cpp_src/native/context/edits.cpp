// The edits that a user asks of a context. Each checks its arguments, and keeps as much of the
// cache and the logits as is still right.
#include "guard/guard.h"

#include <algorithm>
#include <utility>

#include "context/context.h"

namespace pyllama {
namespace {

constexpr const char * EDITED = "the context was edited after the last decode; decode again";

}  // namespace

void Context::drop_caches() {
    cache.clear();
    loans.clear_pending_edit();
    logits.forget(EDITED);
}

// llama.cpp defers shifting keys and planning graphs to its next decode. That decode might be
// aborted halfway, or come only after a save, and either would leave wrong keys. So this decodes a
// spare token at once, with no way to interrupt it, and removes the token again.
void Context::flush(int32_t seq) {
    const Sequence & held = cache.sequences[seq];
    const int32_t cached = held.cached;
    const llama_pos next = cache.media.position(held.tokens, cached);
    const Entry spare{0, std::min(next, max_position - 1), seq, true};
    will_replan = true;
    try {
        compute(&spare, 1, /*encode=*/has_encoder && !encoded, /*interruptible=*/false);
    } catch (const PythonError & error) {
        // llama.cpp does the deferred work before it finds that the cache is full.
        if (error.python_type != std::string_view("ContextFullError")) throw;
    }
    cache.rewind(seq, cached);
    logits.forget(EDITED);
}

// Carries out a raw shift or copy that llama.cpp has deferred, before the cache is read or written.
void Context::finish_raw_edits() {
    const int32_t seq = loans.pending_edit();
    if (seq < 0) return;
    if (!cache.recurrent) {
        loans.clear_pending_edit();
        flush(seq);
    } else if (!cache.unified) {  // a recurrent state could not take the spare token back
        throw PythonError("StateError", "llama.cpp finishes a raw copy or shift only in its next "
                          "decode; decode first");
    }
}

// Shared cells would move for the other sequence too. A picture under M-RoPE takes fewer positions
// than cells. A sliding window would come to cover tokens whose cells it has already dropped.
bool Context::can_shift(int32_t seq) const {
    const Sequence & held = cache.sequences[seq];
    return keys_can_shift && held.shared.empty() &&
           cache.media.position(held.tokens, held.length()) == held.length() &&
           (cache.window == 0 || llama_memory_seq_pos_min(cache.memory, seq) <= 0);
}

// The tokens after the range are replayed by the next decode. With `approximate`, their cells are
// shifted down instead where that is possible, which is quick but not exact.
void Context::remove(int32_t seq, int32_t start, int32_t stop, bool approximate) {
    Sequence & held = cache.sequence(seq);
    stop = std::min(stop, held.length());
    if (start >= stop) return;
    for (const int32_t edge : {start, stop}) cache.media.check_cut(held.tokens, edge);
    const bool shifts = approximate && stop < held.cached && can_shift(seq);
    if (stop < held.length() && !shifts && !held.replayable()) {
        throw PythonError("ValueError", "the positions of sequence ", seq, " were edited, so what "
                          "follows the removed range cannot be replayed; pass approximate=True");
    }
    logits.forget_sequence(seq);
    if (stop == held.length()) return cache.truncate(seq, start);
    if (!shifts) cache.rewind(seq, start);
    held.tokens.erase(held.tokens.begin() + start, held.tokens.begin() + stop);
    if (!shifts) return;
    llama_memory_seq_rm(cache.memory, seq, start, stop);
    llama_memory_seq_add(cache.memory, seq, stop, -1, start - stop);
    held.cached -= stop - start;
    if (held.approximate_from < 0 || start < held.approximate_from) held.approximate_from = start;
    held.known_prefix.clear();
    cache.checkpoints.drop_after(seq, start);
    flush(seq);
}

void Context::copy(int32_t source, int32_t target, int32_t length) {
    const Sequence & original = cache.sequence(source);
    cache.sequence(target);  // checks the id
    cache.media.check_cut(original.tokens, length);
    finish_raw_edits();
    if (target != source || length < original.length()) logits.forget_sequence(target);
    cache.copy(source, target, length);
}

void Context::shift(int32_t seq, int32_t start, int32_t stop, int32_t delta, int32_t divisor) {
    const Sequence & held = cache.sequence(seq);
    stop = std::min(stop, held.length());
    if (start >= stop || (delta == 0 && divisor == 1)) return;
    if (!can_shift(seq) || held.cached < held.length()) {
        throw PythonError("ValueError", "the positions of sequence ", seq, " cannot be edited: "
                          "that needs a RoPE model, f16 or f32 keys, the whole sequence in its "
                          "cache, and no cells shared through copy()");
    }
    if (int64_t(start) + delta < 0 || int64_t(stop) + delta >= max_position) {
        throw PythonError("ValueError", "a shift of ", delta, " moves positions outside 0 to ",
                          max_position - 1);
    }
    llama_memory_seq_add(cache.memory, seq, start, stop, delta);
    llama_memory_seq_div(cache.memory, seq, start, stop, divisor);
    cache.forget_tokens(seq);
    logits.forget(EDITED);
    flush(seq);
}

// If `state` is empty, is refused, or does not fit the tokens, the next decode replays the tokens.
void Context::restore(int32_t seq, const llama_token * tokens, int32_t count, const uint8_t * state,
                      size_t size) {
    Sequence & held = cache.sequence(seq);
    require_generation();
    if (count > max_length) {
        throw context_full(concat("the state has ", count, " tokens, and the context has room for ",
                                  max_length),
                           {"save a shorter one"}, length_arguments());
    }
    std::vector<Entry> unused;
    Entry end{};
    add_entries(unused, seq, tokens, count, 0, end);  // checks the tokens
    finish_raw_edits();
    logits.forget_sequence(seq);
    cache.truncate(seq, 0);
    held.tokens.assign(tokens, tokens + count);
    const bool loaded = size > 0 && llama_state_seq_set_data(raw, state, size, seq) == size;
    const int32_t length = loaded ? cache.length_in_memory(seq) : 0;
    const bool fits = loaded && length <= count && cache.media.round_down(tokens, length) == length;
    cache.rewind(seq, fits ? count : 0);
}

// A control vector that was set through the raw pointer stays, unless ours takes its place.
void Context::apply_adapters(bool had_directions) {
    auto & [loras, scales, directions] = adapters;
    llama_set_adapters_lora(raw, loras.data(), loras.size(), scales.data());
    will_replan = true;
    if (directions.empty() && !had_directions) return;
    if (llama_set_adapter_cvec(raw, directions.empty() ? nullptr : directions.data(),
                               directions.size(), llama_model_n_embd(model.raw), 1,
                               llama_model_n_layer(model.raw)) != 0) {
        raw_computation = true;  // it does not compute what its fingerprint says
        drop_caches();
        throw PythonError("NativeError", "cannot apply the control vector",
                          Call::current()->logged_errors());
    }
}

// With `keep_caches`, the caller knows which sequences go with which adapters, as the engine does.
void Context::set_adapters(Adapters wanted, bool keep_caches) {
    const bool had_directions = !std::exchange(adapters, std::move(wanted)).directions.empty();
    require_open();
    apply_adapters(had_directions);
    if (keep_caches) return;
    raw_adapters = false;
    loans.forget_saved_states();
    drop_caches();
    if (has_encoder) cache.truncate(0, 0);
    encoded = false;
    flush(0);
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_memory_remove(pyllama_context * context, int32_t seq, int32_t start, int32_t stop,
                           bool approximate) {
    context_of(context).remove(seq, start, stop, approximate);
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

size_t pyllama_memory_save_checkpoints(pyllama_context * context, int32_t seq, uint8_t * out) {
    Cache & cache = context_of(context).cache;
    cache.sequence(seq);  // checks the id
    return cache.checkpoints.save(seq, out);
}

void pyllama_memory_restore_checkpoints(pyllama_context * context, int32_t seq,
                                        const uint8_t * bytes, size_t size) {
    Cache & cache = context_of(context).cache;
    cache.sequence(seq);  // checks the id
    cache.checkpoints.restore(seq, bytes, size);
}

void pyllama_context_set_adapters(pyllama_context * context, llama_adapter_lora ** adapters,
                                  float * scales, size_t count, const float * directions,
                                  size_t n_directions, bool keep_caches) {
    context_of(context).set_adapters({{adapters, adapters + count},
                                      {scales, scales + count},
                                      {directions, directions + n_directions}},
                                     keep_caches);
}
