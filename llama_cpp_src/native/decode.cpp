// Running tokens through a context: checked, split to size, interruptible, and all or nothing.
#include "guard.h"

#include <algorithm>
#include <cmath>

#include "context.h"
#include "refusal.h"

namespace pyllama {
namespace {

// An abort inside the graph spoils a recurrent model's state, which only a replay can rebuild.
// A batch this small is over sooner.
constexpr size_t SHORT_BATCH = 8;
// Attention over texts packed together costs the square of their total length.
constexpr size_t EMBEDDING_PACK = 512;

// Contexts that compute at once have been seen to fail on CUDA and Vulkan. Recursive, because a
// signal handler may decode in the middle of a decode.
std::recursive_timed_mutex & gpu_lock = *new std::recursive_timed_mutex;

Refusal aborted() { return Refusal("AbortedError", "aborted; the context is as before the call"); }

}  // namespace

bool Context::should_abort(void * data) {
    const Context & context = *static_cast<Context *>(data);
    if (!context.watching) return false;
    if (context.abort_flag && __atomic_load_n(context.abort_flag, __ATOMIC_RELAXED)) return true;
    Call * call = Call::current();
    return call && call->interrupted();
}

void Context::require_generation() const {
    if (for_embeddings) {
        throw Refusal("ValueError", "this context was made for embeddings: call embed(), or make "
                      "one without embeddings=True");
    }
    if (!memory || !llama_model_has_decoder(model.raw)) {
        throw Refusal("ValueError", "this model only encodes, and cannot generate: use "
                      "Context(model, embeddings=True).embed(texts)");
    }
}

Context::Plan Context::plan(const pyllama_run * runs, size_t n_runs, const llama_token * tokens) {
    std::vector<Entry> replay, batch;
    std::vector<int32_t> next(sequences.size(), -1);
    for (const pyllama_run * run = runs; run < runs + n_runs; run++) {
        const Sequence & held = sequence(run->seq);
        int32_t & pos = next[run->seq];
        if (pos < 0) {
            if (held.cached < held.length() && !held.replayable()) {
                throw Refusal("StateError", "sequence ", run->seq, " has lost its cache, and "
                              "cannot be replayed because its positions were edited; remove it");
            }
            for (pos = held.cached; pos < held.length(); pos++) {
                replay.push_back({held.tokens[pos], pos, run->seq, false});
            }
        }
        if (run->pos >= 0 && run->pos != pos) {
            throw Refusal("ValueError", "sequence ", run->seq, " continues at position ", pos,
                          ", not ", run->pos, "; leave pos out, or first remove what is there");
        }
        const int32_t room = held.replayable() ? max_length : max_position;
        if (run->count > room - pos) {
            throw Refusal("ContextFullError", "sequence ", run->seq, " would have ",
                          int64_t(pos) + run->count, " tokens, and the context has room for ", room,
                          "; remove some, or raise n_ctx");
        }
        for (int32_t left = run->count; left > 0; left--) {
            model.vocabulary.check(*tokens);
            batch.push_back({*tokens++, pos++, run->seq, left <= run->outputs});
        }
    }
    if (batch.empty()) throw Refusal("ValueError", "the batch is empty; add tokens to it first");
    batch.insert(batch.begin(), replay.begin(), replay.end());
    return {std::move(batch), replay.size()};
}

// Runs `count` entries, at most n_batch. Throws unless all went through.
void Context::compute(const Entry * first, size_t count, bool encode, bool interruptible) {
    struct Unwatch {
        Context & context;
        ~Unwatch() { context.watching = false; }
    } unwatch{*this};
    watching = interruptible;
    std::unique_lock gpu(gpu_lock, std::defer_lock);
    do {
        if (should_abort(this)) throw aborted();
    } while (serialize && !gpu.try_lock_for(std::chrono::milliseconds(20)));
    watching = interruptible && !(recurrent && count <= SHORT_BATCH);

    int32_t status;
    try {
        status = native_batch.process(first, count, encode);
        if (serialize) llama_synchronize(raw);
    } catch (const std::exception &) {
        drop_caches();
        throw;
    }
    if (status == 1) {
        throw Refusal("ContextFullError", "the context's ", llama_n_ctx(raw), " cells have no room "
                      "for ", count, " more tokens; remove some sequence, or raise n_ctx");
    }
    forget_logits("the last decode did not finish");
    if (status == 0) return;
    // A recurrent graph also moves the states of sequences that are not in the batch.
    if (status != 2 || recurrent) drop_caches();
    if (status == 2) throw aborted();
    throw Refusal("NativeError", "decoding failed with status ", status,
                  Call::current()->last_words());
}

void Context::decode(const pyllama_run * runs, size_t n_runs, const llama_token * tokens,
                     const int32_t * abort) {
    require_generation();
    if (has_encoder && !encoded) {
        throw Refusal("ValueError", "this model decodes what it has encoded: call encode() first");
    }
    if (holds_nan) drop_caches();
    Plan work = plan(runs, n_runs, tokens);
    const std::vector<Entry> & planned = work.entries;
    abort_flag = abort;
    const size_t n_vocab = model.n_vocab;
    std::vector<float> kept;
    size_t start = 0;
    try {
        for (;; start += n_batch) {
            const size_t count = std::min(n_batch, planned.size() - start);
            compute(&planned[start], count, false, true);
            if (start + count == planned.size()) break;
            for (size_t i = 0; i < count; i++) {  // the next chunk will overwrite these
                if (!planned[start + i].output) continue;
                const float * row = llama_get_logits_ith(raw, i);
                kept.insert(kept.end(), row, row + n_vocab);
            }
        }
    } catch (const std::exception &) {
        for (const pyllama_run * run = runs; run < runs + n_runs; run++) {
            rewind(run->seq, sequences[run->seq].cached);
        }
        throw;
    }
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
    if (no_logits) throw Refusal("IndexError", "there are no logits: ", no_logits);
    const auto & [entries, replayed] = last;
    const int64_t size = entries.size() - replayed;
    if (index < -size || index >= size) {
        throw Refusal("IndexError", "index ", index, " is outside the last batch, which had ", size,
                      " tokens");
    }
    const size_t at = replayed + (index < 0 ? index + size : index);
    if (!entries[at].output) {
        throw Refusal("IndexError", "token ", index, " of the last batch has no logits; ask for "
                      "them with batch.add(..., logits=\"last\") or \"all\"");
    }
    if (entries[at].pos >= sequences[entries[at].seq].length()) {
        throw Refusal("IndexError", "token ", index, " of the last batch was a wrong guess in a "
                      "draft, and has been removed");
    }
    const float * row;
    if (at < last_chunk) {
        const size_t before = std::count_if(entries.begin(), entries.begin() + at,
                                            [](const Entry & entry) { return entry.output; });
        row = &earlier_logits[before * model.n_vocab];
    } else if (!(row = llama_get_logits_ith(raw, at - last_chunk))) {
        throw Refusal("NativeError", "llama.cpp has no logits", Call::current()->last_words());
    }
    holds_nan |= std::isnan(row[0]);
    return row;
}

void Context::encode(const llama_token * tokens, int32_t count, const int32_t * abort) {
    require_generation();
    if (!has_encoder) throw Refusal("ValueError", "this model has no encoder: call decode()");
    if (count == 0) throw Refusal("ValueError", "there is nothing to encode");
    if (uint32_t(count) > llama_n_ubatch(raw)) {
        throw Refusal("ContextFullError", "the input has ", count, " tokens, and the encoder "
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

void Context::embed(const llama_token * tokens, const int32_t * lengths, size_t n_texts,
                    float * rows, size_t width, const int32_t * abort) {
    for (size_t text = 0, at = 0; text < n_texts; text++) {
        for (int32_t pos = 0; pos < lengths[text]; pos++) model.vocabulary.check(tokens[at++]);
    }
    const bool pooled = llama_pooling_type(raw) != LLAMA_POOLING_TYPE_NONE;
    const size_t pack_size = std::min<size_t>(EMBEDDING_PACK, llama_n_ubatch(raw));
    // Pooling is right only for a text that lies whole in one micro-batch, and a recurrent model
    // cuts micro-batches by its own rule.
    const int32_t max_texts = recurrent || has_encoder ? 1 : sequences.size();
    abort_flag = abort;
    for (size_t text = 0; text < n_texts;) {
        std::vector<Entry> pack;
        int32_t seq = 0;
        do {
            for (int32_t pos = 0; pos < lengths[text]; pos++) {
                pack.push_back({*tokens++, pos, seq, true});
            }
        } while (++text, ++seq < max_texts && text < n_texts &&
                             pack.size() + lengths[text] <= pack_size);
        drop_caches();
        compute(pack.data(), pack.size(), has_encoder, true);
        for (size_t i = 0; i < (pooled ? size_t(seq) : pack.size()); i++) {
            const float * row =
                pooled ? llama_get_embeddings_seq(raw, i) : llama_get_embeddings_ith(raw, i);
            if (!row) throw Refusal("NativeError", "this model gives no embeddings");
            holds_nan |= std::isnan(row[0]);
            rows = std::copy(row, row + width, rows);
        }
    }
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

void pyllama_embed(pyllama_context * context, const llama_token * tokens, const int32_t * lengths,
                   size_t n_texts, float * rows, size_t width, const int32_t * abort) {
    context_of(context).embed(tokens, lengths, n_texts, rows, width, abort);
}
