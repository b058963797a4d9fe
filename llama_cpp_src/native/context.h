// A llama_context with the books that make it safe to use.
//
// The tokens of each sequence are the truth, and llama.cpp's memory is a cache of a prefix of them.
// Where the cache cannot follow an edit or a failure it is dropped, and the next decode of that
// sequence replays the tokens. The books are kept here and not in Python so that a decode is one
// release of the GIL, and so that no KeyboardInterrupt can land between a change and its record.
#pragma once

#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "model.h"
#include "pyllama.h"
#include "refusal.h"
#include "versions.h"

namespace pyllama {

using versions::Entry;

struct Sequence {
    std::vector<llama_token> tokens;  // by position; LLAMA_TOKEN_NULL where not known
    int32_t cached = 0;
    bool shares_cells = false;

    int32_t length() const { return int32_t(tokens.size()); }
    bool replayable() const { return tokens.empty() || tokens[0] != LLAMA_TOKEN_NULL; }
};

class Context : public pyllama_context {
public:
    Context(const Model & model, llama_context_params params, bool serialize);

    const Model & model;

    // decode.cpp
    void decode(const pyllama_run * runs, size_t n_runs, const llama_token * tokens,
                const int32_t * abort);
    const float * logits(int64_t index);
    void encode(const llama_token * tokens, int32_t count, const int32_t * abort);
    void embed(const llama_token * tokens, const int32_t * lengths, size_t n_texts, float * rows,
               size_t width, const int32_t * abort);

    // memory.cpp
    Sequence & sequence(int32_t seq);
    bool can_rewind(int32_t seq, int32_t length);
    void truncate(int32_t seq, int32_t length);  // keeps the logits; an edit calls forget_logits
    void remove(int32_t seq, int32_t start, int32_t stop, bool approximate);
    void copy(int32_t source, int32_t target, int32_t length);
    void shift(int32_t seq, int32_t start, int32_t stop, int32_t delta, int32_t divisor);
    void restore(int32_t seq, const llama_token * tokens, int32_t count, const uint8_t * cache,
                 size_t size);
    void set_adapters(llama_adapter_lora ** adapters, float * scales, size_t count);
    void resync();

    // step.cpp
    std::vector<int32_t> step_result;
    std::chrono::steady_clock::time_point step_ended;
    std::thread::id step_thread;

private:
    struct Plan {
        std::vector<Entry> entries;  // `replayed` of them, then the caller's batch
        size_t replayed = 0;
    };

    static bool should_abort(void * context);

    void require_generation() const;
    Plan plan(const pyllama_run * runs, size_t n_runs, const llama_token * tokens);
    void compute(const Entry * first, size_t count, bool encode, bool interruptible);
    void forget_logits(const char * why);

    void rewind(int32_t seq, int32_t length);
    void drop_caches();
    void settle(int32_t seq);
    bool can_shift(int32_t seq);
    void adopt_positions(int32_t seq);

    const std::unique_ptr<llama_context, void (*)(llama_context *)> owned;
    versions::NativeBatch native_batch;
    const llama_memory_t memory;
    const size_t n_batch;
    const int32_t window;  // of sliding-window attention, or 0
    const bool recurrent, unified, for_embeddings, has_encoder, serialize;
    bool keys_can_shift;
    int32_t max_position;
    bool encoded = false;
    bool holds_nan = false;  // which times zero is NaN, so it would outlive its sequence
    std::vector<Sequence> sequences;

    Plan last;
    size_t last_chunk = 0;              // the first entry whose logits llama.cpp still has
    std::vector<float> earlier_logits;  // of the outputs before that
    const char * no_logits = "nothing has been decoded yet";

    const int32_t * abort_flag = nullptr;
    bool watching = false;
};

inline Refusal damaged_logits() {
    return Refusal("NativeError", "the logits hold NaN or infinity: the model file is damaged, or "
                   "an adapter or a context setting is out of range");
}

inline Context & context_of(pyllama_context * head) { return *static_cast<Context *>(head); }

}  // namespace pyllama
