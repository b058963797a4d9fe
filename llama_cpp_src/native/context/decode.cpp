// Running tokens through a context: decoding, encoding, embedding, and running a text aside.
//
// A decode is all or nothing. `plan` checks the whole batch before anything is computed, and puts
// before it the tokens that its sequences have to replay. The entries then go to llama.cpp in as
// many calls as it takes. The tokens are recorded only after the last call, so after a failure it
// is enough to rewind each sequence's cache to what the record says.
#include "guard/guard.h"

#include <algorithm>
#include <cmath>

#include "context/batching.h"
#include "context/context.h"

namespace pyllama {
namespace {

// `embed` packs short texts into one call, up to this many tokens. Attention over a pack costs the
// square of its length, so a larger one would be slower.
constexpr size_t EMBEDDING_PACK = 512;

int32_t cells_in_use(const Cache & cache) {
    CellCount cells;
    for (const Sequence & held : cache.sequences) cells.add(held, held.cached);
    return cells.total;
}

}  // namespace

void Context::require_generation() const {
    require_open();
    if (for_embeddings) {
        throw PythonError("ValueError", "this context was made for embeddings: call embed(), or "
                          "make one without embeddings=True");
    }
    if (!cache.memory || !llama_model_has_decoder(model.raw)) {
        throw PythonError("ValueError", "this model only encodes, and cannot generate: use "
                          "Context(model, embeddings=True).embed(texts)");
    }
}

// Checks the tokens, and appends an entry for each. The last `outputs` of them get logits. `next`
// gives the index and position of the first token, and is advanced past the last.
void Context::add_entries(std::vector<Entry> & entries, int32_t seq, const llama_token * tokens,
                          int32_t count, int32_t outputs, Entry & next) const {
    for (int32_t left = count; left > 0;) {
        if (!is_media(*tokens) || !cache.media.has(*tokens)) {
            model.vocabulary.check(*tokens);
            entries.push_back({*tokens++, next.index++, seq, left-- <= outputs, next.pos++});
            continue;
        }
        const pyllama_media & chunk = cache.media.chunk_at(tokens, left);
        for (int32_t row = 0; row < chunk.count; row++) {
            entries.push_back(
                {*tokens++, next.index++, seq, left-- <= outputs, next.pos, &chunk, row});
        }
        next.pos += chunk.n_positions;
    }
}

Context::Plan Context::plan(const pyllama_run * runs, size_t n_runs, const llama_token * tokens) {
    std::vector<Entry> replay, batch;
    std::vector<Checkpoints::Planned> checkpoints;
    // Where each sequence continues. The index is -1 until the sequence's first run.
    std::vector<Entry> ends(n_sequences, {0, -1});
    for (const pyllama_run * run = runs; run < runs + n_runs; tokens += run++->count) {
        const Sequence & held = cache.sequence(run->seq);
        Entry & next = ends[run->seq];
        if (next.index < 0) {
            if (held.cached < held.length() && !held.replayable()) {
                throw PythonError("StateError", "sequence ", run->seq, " has lost its cache, and "
                                  "cannot be replayed because its tokens are not known; remove it");
            }
            next.index = held.cached;
            next.pos = cache.media.position(held.tokens, held.cached);
            add_entries(replay, run->seq, held.tokens.data() + held.cached,
                        held.length() - held.cached, 0, next);
        }
        const int32_t start = next.index;
        if (run->pos >= 0 && run->pos != start) {
            throw PythonError("ValueError", "sequence ", run->seq, " continues at position ", start,
                              ", not ", run->pos, "; leave pos out, or first remove what is there");
        }
        // Edited positions may have gaps, so they can pass the number of cells.
        const int32_t room = held.replayable() ? max_length : max_position;
        if (run->count > room - start) {
            throw context_full(concat("sequence ", run->seq, " would have ",
                                      int64_t(start) + run->count,
                                      " tokens, and the context has room for ", room),
                               {"remove some"}, length_arguments());
        }
        if (!held.replayable() && std::any_of(tokens, tokens + run->count, is_media)) {
            throw PythonError("ValueError", "the tokens of sequence ", run->seq, " are not known, "
                              "so only text can follow them; remove it, and decode it again");
        }
        const size_t first = batch.size();
        add_entries(batch, run->seq, tokens, run->count, run->outputs, next);
        if (start == held.length()) cache.checkpoints.plan(*run, tokens, first, checkpoints);
    }
    if (batch.empty() && replay.empty()) {
        throw PythonError("ValueError", "the batch is empty; add tokens to it first");
    }
    batch.insert(batch.begin(), replay.begin(), replay.end());
    for (Checkpoints::Planned & each : checkpoints) each.entry += replay.size();
    return {std::move(batch), replay.size(), std::move(checkpoints)};
}

size_t Context::call_size(const Entry * entries, size_t count) const {
    if (watch.active()) {  // one micro-batch of one sequence, whose rows llama.cpp leaves in order
        const auto differs = [seq = entries->seq](const Entry & each) { return each.seq != seq; };
        count = std::find_if(entries, entries + std::min(count, n_ubatch), differs) - entries;
    }
    return next_call_size(cache, model.on_gpu, entries, count);
}

void Context::decode(const pyllama_run * runs, size_t n_runs, const llama_token * tokens,
                     const pyllama_flag * abort) {
    require_generation();
    if (has_encoder && !encoded) {
        throw PythonError("ValueError",
                          "this model decodes what it has encoded: call encode() first");
    }
    if (cache.holds_nan) drop_caches();
    if (!cache.recurrent) finish_raw_edits();  // now, so that an abort cannot leave them half done
    auto [entries, replayed, checkpoints] = plan(runs, n_runs, tokens);
    abort_flag = abort;
    watch.begin();
    std::vector<float> saved_logits;
    size_t start = 0;
    auto due = checkpoints.begin();
    try {
        for (size_t count;; start += count) {
            for (; due != checkpoints.end() && due->entry == start; ++due) {
                cache.checkpoints.take(entries[start].seq, entries[start].index, due->kind);
            }
            const size_t stop = due == checkpoints.end() ? entries.size() : due->entry;
            if (watch.active() && start < replayed) {  // a watcher is not shown the replay
                count = call_size(&entries[start], std::min(stop, replayed) - start);
                compute(&entries[start], count, /*encode=*/false, /*interruptible=*/true);
            } else {
                count = call_size(&entries[start], stop - start);
                compute_watched(&entries[start], count, /*encode=*/false);
            }
            cache.checkpoints.take_periodic(&entries[start], count);
            if (start + count == entries.size()) break;
            for (size_t i = 0; i < count; i++) {  // the next call will overwrite these logits
                if (!entries[start + i].output) continue;
                const float * row = llama_get_logits_ith(raw, i);
                saved_logits.insert(saved_logits.end(), row, row + model.n_vocab);
            }
        }
        watch.deliver();
    } catch (const std::exception &) {
        set_causal(true);
        for (const pyllama_run * run = runs; run < runs + n_runs; run++) {
            cache.rewind(run->seq, cache.sequences[run->seq].cached);
        }
        throw;
    }
    set_causal(true);
    for (size_t i = 0; i < entries.size(); i++) {
        Sequence & held = cache.sequences[entries[i].seq];
        if (i >= replayed) held.tokens.push_back(entries[i].token);
        held.cached = held.length();
    }
    logits.keep({std::move(entries), replayed, start, std::move(saved_logits)});
}

void Context::encode(const llama_token * tokens, int32_t count, const pyllama_flag * abort) {
    require_generation();
    if (!has_encoder) throw PythonError("ValueError", "this model has no encoder: call decode()");
    if (count == 0) throw PythonError("ValueError", "there is nothing to encode");
    if (size_t(count) > n_ubatch) {
        throw context_full(concat("the input has ", count, " tokens, and the encoder takes ",
                                  n_ubatch, ", the least of n_ctx, n_batch and n_ubatch"),
                           {"shorten it"}, {"n_ctx", "n_batch", "n_ubatch"});
    }
    std::vector<Entry> input;
    for (int32_t pos = 0; pos < count; pos++) {
        model.vocabulary.check(tokens[pos]);
        input.push_back({tokens[pos], pos, 0, true});
    }
    abort_flag = abort;
    encoded = false;
    cache.truncate(0, 0);  // the tokens decoded so far answered the previous input
    watch.begin();
    compute_watched(input.data(), input.size(), /*encode=*/true);
    logits.forget("nothing has been decoded since encode()");
    watch.deliver();
    encoded = true;
}

void Context::embed(const llama_token * tokens, const int32_t * lengths, size_t n_texts,
                    float * rows, size_t width, const pyllama_flag * abort) {
    for (size_t text = 0, at = 0; text < n_texts; text++) {
        for (int32_t pos = 0; pos < lengths[text]; pos++) model.vocabulary.check(tokens[at++]);
    }
    const bool pooled = llama_pooling_type(raw) != LLAMA_POOLING_TYPE_NONE;
    const size_t pack_size = std::min<size_t>({EMBEDDING_PACK, n_ubatch, llama_n_ctx(raw)});
    // Pooling is right only for a text that lies whole in one micro-batch. For a recurrent model
    // llama.cpp cuts micro-batches by a rule of its own, so each text goes in alone.
    // So it does for a watcher, who must get the rows in order.
    watch.begin();
    const int32_t max_texts = cache.recurrent || has_encoder || watch.active() ? 1 : n_sequences;
    abort_flag = abort;
    for (size_t text = 0; text < n_texts;) {
        std::vector<Entry> pack;
        int32_t seq = 0;  // each text of the pack takes the next sequence
        do {
            for (int32_t pos = 0; pos < lengths[text]; pos++) {
                pack.push_back({*tokens++, pos, seq, true});
            }
            text++, seq++;
        } while (seq < max_texts && text < n_texts && pack.size() + lengths[text] <= pack_size);
        drop_caches();
        const size_t part = embeds_in_parts ? n_ubatch : pack.size();
        for (size_t start = 0; start < pack.size(); start += part) {
            const size_t count = std::min(part, pack.size() - start);
            compute_watched(&pack[start], count, /*encode=*/has_encoder);
        }
        for (size_t i = 0; i < (pooled ? size_t(seq) : pack.size()); i++) {
            const float * row =
                pooled ? llama_get_embeddings_seq(raw, i) : llama_get_embeddings_ith(raw, i);
            if (!row) throw PythonError("NativeError", "this model gives no embeddings");
            cache.holds_nan |= std::isnan(row[0]);
            rows = std::copy(row, row + width, rows);
        }
    }
    watch.deliver();
}

// The text borrows a sequence, an empty one if there is any. What it must evict is replayed later.
void Context::run_aside(const llama_token * tokens, int32_t count, bool outputs,
                        const pyllama_flag * abort) {
    if (has_encoder) throw PythonError("ValueError", "for an encoder-decoder model, use watch()");
    if (count == 0) throw PythonError("ValueError", "there are no tokens");
    if (count > max_length) {
        throw context_full(concat("the text has ", count, " tokens, and the context has room for ",
                                  max_length),
                           {"shorten it"}, length_arguments());
    }
    const auto loss = [](const Sequence & each) {
        return each.replayable() ? each.cached : INT32_MAX;
    };
    const auto lender = std::min_element(cache.sequences.begin(), cache.sequences.end(),
                                         [&](auto & a, auto & b) { return loss(a) < loss(b); });
    if (!lender->replayable()) {
        throw PythonError("StateError", "this needs the cells of a sequence, and none can be "
                          "replayed because their tokens are not known; remove one");
    }
    const int32_t seq = lender - cache.sequences.begin();
    std::vector<Entry> entries;
    Entry end{};
    add_entries(entries, seq, tokens, count, outputs || !can_generate ? count : 0, end);
    if (cache.holds_nan || for_embeddings) drop_caches();
    finish_raw_edits();
    const auto give_back = [&] {
        set_causal(true);
        cache.rewind(seq, 0);
        logits.forget("hidden_states() has run since the last decode; decode again");
    };
    cache.rewind(seq, 0);
    for (int32_t other = 0; other < n_sequences && cells_in_use(cache) > n_cells - count; other++) {
        if (cache.unified && cache.sequences[other].replayable()) cache.rewind(other, 0);
    }
    abort_flag = abort;
    try {
        watch.begin();
        for (size_t start = 0, size; start < entries.size(); start += size) {
            size = call_size(&entries[start], entries.size() - start);
            compute_watched(&entries[start], size, /*encode=*/false);
            watch.deliver();  // each graph by itself, since their names may differ
        }
    } catch (const std::exception &) {
        give_back();
        throw;
    }
    give_back();
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_logits(pyllama_context * visible, int64_t index, float * logits) {
    Context & context = context_of(visible);
    const float * row = context.logits.row(index);
    int damaged = 0;
    for (int32_t token = 0; token < context.model.n_vocab; token++) {
        logits[token] = row[token];
        damaged |= !(row[token] < INFINITY);
    }
    if (damaged) throw damaged_logits();
}

void pyllama_encode(pyllama_context * context, const llama_token * tokens, int32_t count,
                    const pyllama_flag * abort) {
    context_of(context).encode(tokens, count, abort);
}

void pyllama_run_aside(pyllama_context * context, const llama_token * tokens, int32_t count,
                       bool outputs, const pyllama_flag * abort) {
    context_of(context).run_aside(tokens, count, outputs, abort);
}

void pyllama_embed(pyllama_context * context, const llama_token * tokens, const int32_t * lengths,
                   size_t n_texts, float * rows, size_t width, const pyllama_flag * abort) {
    context_of(context).embed(tokens, lengths, n_texts, rows, width, abort);
}
