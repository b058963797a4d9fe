// All that differs between llama.cpp versions, decided by what their headers declare. For each
// declared function, the build writes a macro PYLLAMA_HAS_<name> into "declared.h". Its value is
// the number of the function's parameters.
#pragma once

#include <array>
#include <vector>

#include "declared.h"
#include "pyllama.h"

namespace pyllama {

// What llama_decode returns. A status below INVALID_BATCH is a failure inside the computation.
enum DecodeStatus { INVALID_BATCH = -1, DECODED = 0, CACHE_FULL = 1, ABORTED = 2 };

// One token of a batch, or one row of a media chunk's embeddings.
struct Entry {
    llama_token token;
    int32_t index;  // its place in its sequence
    llama_seq_id seq;
    bool output;            // whether it gets logits
    llama_pos pos = index;  // for a row of a media chunk, the position at which the chunk starts
    const pyllama_media * media = nullptr;
    int32_t row = 0;  // which row of `media` it is

    bool ends_media() const { return !media || row + 1 == media->count; }

    std::array<llama_pos, 4> media_positions() const {
        if (!media->positions) return {pos + row, pos + row, pos + row, 0};
        const int32_t * own = media->positions + 8 * size_t(row);
        std::array<llama_pos, 4> all;
        for (int axis = 0; axis < 4; axis++) all[axis] = own[axis] + own[4 + axis] * pos;
        return all;
    }
};

namespace versions {

// Hands entries to llama.cpp, and returns a DecodeStatus. The entries of one call are either all
// text, or all rows of media chunks.
class NativeBatch {
public:
    NativeBatch(const NativeBatch &) = delete;
#ifdef PYLLAMA_HAS_llama_process
    explicit NativeBatch(llama_context * context)
        : context(context), batch(llama_batch_ext_init(context)) {}
    ~NativeBatch() { llama_batch_ext_free(batch); }

    int32_t process(const Entry * entries, size_t count, bool encode) {
        const size_t width = llama_model_n_embd_inp(llama_get_model(context));
        llama_batch_ext_clear(batch);
        for (const Entry * entry = entries; entry < entries + count; entry++) {
            const pyllama_media * media = entry->media;
            const int32_t index =
                media ? llama_batch_ext_add_embd(batch, entry->seq,
                                                 {media->embeddings + entry->row * width, 1, width})
                      : llama_batch_ext_add_token(batch, entry->seq, entry->token);
            if (index < 0) return INVALID_BATCH;
            llama_batch_ext_set_pos(batch, index,
                                    media ? entry->media_positions().data() : &entry->pos);
            llama_batch_ext_set_output_logits(batch, index, entry->output);
        }
        const auto type = encode ? LLAMA_PROCESS_TYPE_ENCODE : LLAMA_PROCESS_TYPE_DECODE;
        return llama_process(context, type, batch);
    }

private:
    llama_context * const context;
    llama_batch_ext * const batch;
#else
    explicit NativeBatch(llama_context * context) : context(context) {}

    int32_t process(const Entry * entries, size_t count, bool encode) {
        const pyllama_media * media = entries->media;
        std::vector<int32_t> tokens(count), positions(media ? 4 * count : count);
        std::vector<int32_t> seqs(count), ones(count, 1);
        std::vector<llama_seq_id *> seq_lists(count);
        std::vector<int8_t> outputs(count);
        for (size_t i = 0; i < count; i++) {
            tokens[i] = entries[i].token;
            positions[i] = entries[i].pos;
            for (int axis = 0; media && axis < 4; axis++) {
                positions[axis * count + i] = entries[i].media_positions()[axis];
            }
            seqs[i] = entries[i].seq;
            seq_lists[i] = &seqs[i];
            outputs[i] = entries[i].output;
        }
        llama_batch batch{int32_t(count), tokens.data(),    nullptr,       positions.data(),
                          ones.data(),    seq_lists.data(), outputs.data()};
        std::vector<float> rows;
        if (media) {
            const size_t width = llama_model_n_embd_inp(llama_get_model(context));
            for (const Entry * entry = entries; entry < entries + count; entry++) {
                const float * row = entry->media->embeddings + entry->row * width;
                rows.insert(rows.end(), row, row + width);
            }
            batch.token = nullptr;
            batch.embd = rows.data();
        }
        return encode ? llama_encode(context, batch) : llama_decode(context, batch);
    }

private:
    llama_context * const context;
#endif
};

inline llama_sampler * penalties([[maybe_unused]] int32_t n_vocab, int32_t last_n, float repeat,
                                 float frequency, float presence) {
#if PYLLAMA_HAS_llama_sampler_init_penalties == 5
    return llama_sampler_init_penalties(n_vocab, last_n, repeat, frequency, presence);
#else
    return llama_sampler_init_penalties(last_n, repeat, frequency, presence);
#endif
}

inline llama_sampler * dry(const llama_vocab * vocab, float multiplier, float base, int32_t allowed,
                           int32_t last_n, const char ** breakers, size_t count) {
#if PYLLAMA_HAS_llama_sampler_init_dry == 7
    return llama_sampler_init_dry(vocab, multiplier, base, allowed, last_n, breakers, count);
#else
    return llama_sampler_init_dry(vocab, last_n, multiplier, base, allowed, last_n, breakers,
                                  count);
#endif
}

// The tokens that the model's makers say must never be sampled.
inline std::vector<llama_token> suppressed([[maybe_unused]] const llama_vocab * vocab) {
#ifdef PYLLAMA_HAS_llama_vocab_get_suppress_tokens
    int32_t count = 0;
    const llama_token * tokens = llama_vocab_get_suppress_tokens(vocab, &count);
    return {tokens, tokens + count};
#else
    return {};
#endif
}

}  // namespace versions
}  // namespace pyllama
