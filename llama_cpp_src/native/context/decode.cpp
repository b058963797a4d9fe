// Running tokens through a context: checked, split to size, interruptible, and all or nothing.
#include "guard/guard.h"

#include <algorithm>
#include <cmath>

#include "context/context.h"
#include "guard/python_error.h"
#include "platform/gpu_lock.h"

namespace pyllama {
namespace {

// An abort inside the graph spoils a recurrent model's state, which only a replay can rebuild.
// A batch this small is over sooner.
constexpr size_t SHORT_BATCH = 8;

PythonError aborted() { return PythonError("AbortedError", "aborted; the context is as before the call"); }

}  // namespace

bool Context::should_abort(void * data) {
    const Context & context = *static_cast<Context *>(data);
    if (!context.watching) return false;
    const bool flagged = context.abort_flag && __atomic_load_n(context.abort_flag, __ATOMIC_RELAXED);
    Call * call = Call::current();
    return call ? call->aborting = flagged || call->interrupted() : flagged;
}

void Context::require_generation() const {
    if (for_embeddings) {
        throw PythonError("ValueError", "this context was made for embeddings: call embed(), or make "
                      "one without embeddings=True");
    }
    if (!memory || !llama_model_has_decoder(model.raw)) {
        throw PythonError("ValueError", "this model only encodes, and cannot generate: use "
                      "Context(model, embeddings=True).embed(texts)");
    }
}

// The last `outputs` of them get logits. `next` has the index and position of the first, and moves on.
void Context::add_entries(std::vector<Entry> & entries, int32_t seq, const llama_token * tokens,
                          int32_t count, int32_t outputs, Entry & next) const {
    for (int32_t left = count; left > 0;) {
        if (!is_media(*tokens) || !media.has(*tokens)) {
            model.vocabulary.check(*tokens);
            entries.push_back({*tokens++, next.index++, seq, left-- <= outputs, next.pos++});
            continue;
        }
        const pyllama_media & chunk = media.starting(tokens, left);
        for (int32_t row = 0; row < chunk.count; row++) {
            entries.push_back({*tokens++, next.index++, seq, left-- <= outputs, next.pos, &chunk, row});
        }
        next.pos += chunk.n_positions;
    }
}

Context::Plan Context::plan(const pyllama_run * runs, size_t n_runs, const llama_token * tokens) {
    std::vector<Entry> replay, batch;
    std::vector<PlannedCheckpoint> checkpoints;
    std::vector<Entry> ends(sequences.size(), {0, -1});
    for (const pyllama_run * run = runs; run < runs + n_runs; tokens += run++->count) {
        const Sequence & held = sequence(run->seq);
        Entry & next = ends[run->seq];
        if (next.index < 0) {
            if (held.cached < held.length() && !held.replayable()) {
                throw PythonError("StateError", "sequence ", run->seq, " has lost its cache, and "
                              "cannot be replayed because its tokens are not known; remove it");
            }
            next.index = held.cached;
            next.pos = media.position(held.tokens, held.cached);
            add_entries(replay, run->seq, held.tokens.data() + held.cached,
                        held.length() - held.cached, 0, next);
        }
        const int32_t start = next.index;
        if (run->pos >= 0 && run->pos != start) {
            throw PythonError("ValueError", "sequence ", run->seq, " continues at position ", start,
                          ", not ", run->pos, "; leave pos out, or first remove what is there");
        }
        const int32_t room = held.replayable() ? max_length : max_position;
        if (run->count > room - start) {
            throw PythonError("ContextFullError", "sequence ", run->seq, " would have ",
                          int64_t(start) + run->count, " tokens, and the context has room for ", room,
                          "; remove some", or_raise_n_ctx());
        }
        if (!held.replayable() && std::any_of(tokens, tokens + run->count, is_media)) {
            throw PythonError("ValueError", "the tokens of sequence ", run->seq, " are not known, so "
                              "no picture can follow them; remove it, and decode it again");
        }
        const size_t first = batch.size();
        add_entries(batch, run->seq, tokens, run->count, run->outputs, next);
        if (start == held.length()) plan_checkpoints(*run, tokens, first, checkpoints);
    }
    if (batch.empty()) throw PythonError("ValueError", "the batch is empty; add tokens to it first");
    batch.insert(batch.begin(), replay.begin(), replay.end());
    for (PlannedCheckpoint & each : checkpoints) each.entry += replay.size();
    return {std::move(batch), replay.size(), std::move(checkpoints)};
}

void Context::set_causal(bool causal) {
    if (causal != non_causal) return;
    llama_set_causal_attn(raw, causal);
    non_causal = !causal;
    replans = true;
}

// Runs `count` entries, at most n_batch. Throws unless all went through.
void Context::compute(const Entry * first, size_t count, bool encode, bool interruptible) {
    struct Unwatch {
        Context & context;
        ~Unwatch() {
            context.watching = false;
            if (context.planning) context.planning.unlock();
        }
    } unwatch{*this};
    watching = interruptible;
    std::unique_lock gpu(*gpu_lock, std::defer_lock);
    do {
        if (should_abort(this)) throw aborted();
    } while (serialize && !gpu.try_lock_for(std::chrono::milliseconds(20)));
    watching = interruptible && !(recurrent && count <= SHORT_BATCH);

    threads.before_compute();
    int32_t status;
    work_explained = true;
    try {
        set_causal(!first->media || !first->media->non_causal);
        planning_thread = std::this_thread::get_id();
        if (replans) planning.lock();
        status = native_batch.process(first, count, encode);
        threads.after_compute();
        if (serialize) llama_synchronize(raw);
    } catch (const std::exception &) {
        drop_caches();
        throw;
    }
    if (status == 1) {
        throw PythonError("ContextFullError", "the context's ", llama_n_ctx(raw), " cells have no room "
                      "for ", count, " more tokens; remove some sequence, or raise n_ctx");
    }
    forget_logits("the last decode did not finish");
    if (status == 0) {
        reserved.used(count, n_ubatch);
        put_off = -1;
        replans = false;
        return;
    }
    // A recurrent graph also moves the states of sequences that are not in the batch.
    if (status != 2 || recurrent) drop_caches();
    if (status == 2) throw aborted();
    throw PythonError("NativeError", "decoding failed with status ", status,
                  Call::current()->logged_errors());
}

void Context::decode(const pyllama_run * runs, size_t n_runs, const llama_token * tokens,
                     const int32_t * abort) {
    require_generation();
    if (has_encoder && !encoded) {
        throw PythonError("ValueError", "this model decodes what it has encoded: call encode() first");
    }
    if (holds_nan) drop_caches();
    if (!recurrent) finish_raw_edits();  // or an abort could cut them short
    Plan work = plan(runs, n_runs, tokens);
    const std::vector<Entry> & planned = work.entries;
    abort_flag = abort;
    const size_t n_vocab = model.n_vocab;
    std::vector<float> kept;
    size_t start = 0;
    auto due = work.checkpoints.begin();
    try {
        for (size_t count;; start += count) {
            for (; due != work.checkpoints.end() && due->entry == start; ++due) {
                take_checkpoint(planned[start].seq, planned[start].index, due->kind);
            }
            const size_t stop = due == work.checkpoints.end() ? planned.size() : due->entry;
            count = call_size(&planned[start], stop - start);
            compute(&planned[start], count, false, true);
            take_periodic_checkpoints(&planned[start], count);
            if (start + count == planned.size()) break;
            for (size_t i = 0; i < count; i++) {  // the next chunk will overwrite these
                if (!planned[start + i].output) continue;
                const float * row = llama_get_logits_ith(raw, i);
                kept.insert(kept.end(), row, row + n_vocab);
            }
        }
    } catch (const std::exception &) {
        set_causal(true);
        for (const pyllama_run * run = runs; run < runs + n_runs; run++) {
            rewind(run->seq, sequences[run->seq].cached);
        }
        throw;
    }
    set_causal(true);
    for (size_t i = work.replayed; i < planned.size(); i++) {
        Sequence & held = sequences[planned[i].seq];
        held.tokens.push_back(planned[i].token);
        held.cached = held.length();
    }
    last = std::move(work);
    last_chunk = start;
    earlier_logits.swap(kept);
    no_logits = nullptr;
}

void Context::forget_logits(const char * why) {
    no_logits = why;
    earlier_logits = {};
}

const float * Context::logits(int64_t index) {
    if (no_logits) throw PythonError("IndexError", "there are no logits: ", no_logits);
    const auto & [entries, replayed, _] = last;
    const int64_t size = entries.size() - replayed;
    if (index < -size || index >= size) {
        throw PythonError("IndexError", "index ", index, " is outside the last batch, which had ", size,
                      " tokens");
    }
    const size_t at = replayed + (index < 0 ? index + size : index);
    if (!entries[at].output) {
        throw PythonError("IndexError", "token ", index, " of the last batch has no logits; ask for "
                      "them with batch.add(..., logits=\"last\") or \"all\"");
    }
    if (entries[at].index >= sequences[entries[at].seq].length()) {
        throw PythonError("IndexError", "token ", index, " of the last batch was a wrong guess in a "
                      "draft, and has been removed");
    }
    const float * row;
    if (at < last_chunk) {
        const size_t before = std::count_if(entries.begin(), entries.begin() + at,
                                            [](const Entry & entry) { return entry.output; });
        row = &earlier_logits[before * model.n_vocab];
    } else if (!(row = llama_get_logits_ith(raw, at - last_chunk))) {
        throw PythonError("NativeError", "llama.cpp has no logits", Call::current()->logged_errors());
    }
    holds_nan |= std::isnan(row[0]);
    return row;
}

void Context::encode(const llama_token * tokens, int32_t count, const int32_t * abort) {
    require_generation();
    if (!has_encoder) throw PythonError("ValueError", "this model has no encoder: call decode()");
    if (count == 0) throw PythonError("ValueError", "there is nothing to encode");
    if (uint32_t(count) > llama_n_ubatch(raw)) {
        throw PythonError("ContextFullError", "the input has ", count, " tokens, and the encoder "
                      "takes ", llama_n_ubatch(raw), "; raise n_ctx, n_batch and n_ubatch");
    }
    std::vector<Entry> input;
    for (int32_t pos = 0; pos < count; pos++) {
        model.vocabulary.check(tokens[pos]);
        input.push_back({tokens[pos], pos, 0, true});
    }
    abort_flag = abort;
    encoded = false;
    truncate(0, 0);  // what was decoded answered the previous input
    compute(input.data(), input.size(), true, true);
    forget_logits("nothing has been decoded since encode()");
    encoded = true;
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_logits(pyllama_context * head, int64_t index, float * logits) {
    Context & context = context_of(head);
    const float * row = context.logits(index);
    int damaged = 0;
    for (int32_t token = 0; token < context.model.n_vocab; token++) {
        logits[token] = row[token];
        damaged |= !(row[token] < INFINITY);
    }
    if (damaged) throw damaged_logits();
}

void pyllama_encode(pyllama_context * context, const llama_token * tokens, int32_t count,
                    const int32_t * abort) {
    context_of(context).encode(tokens, count, abort);
}
