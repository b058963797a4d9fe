// A llama_context that checks what it is given, and stays usable after any failure.
//
// Context has the operations that may have to compute. Its parts keep the state: Cache knows what
// each sequence holds, Logits has the last batch's output, and ContextLoans follows raw calls.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "context/cache.h"
#include "context/loans.h"
#include "context/logits.h"
#include "context/reserved_memory.h"
#include "context/threads.h"
#include "context/watch.h"
#include "guard/exit.h"
#include "model/model.h"
#include "platform/locks.h"
#include "pyllama.h"
#include "versions.h"

namespace pyllama {

// What step.cpp keeps from one step to the next.
struct LastStep {
    std::vector<std::vector<llama_token>> sampled;  // by run; Python reads them after the step
    std::chrono::steady_clock::time_point ended;
    std::thread::id thread;
};

struct Adapters {
    std::vector<llama_adapter_lora *> loras;
    std::vector<float> scales;
    std::vector<float> directions;  // the control vector, or nothing
};

class Context final : public pyllama_context, FreedAtExit {
    // It comes first so that it is made before the parts that refer to it, and freed after them.
    std::unique_ptr<llama_context, void (*)(llama_context *)> owned;

public:
    Context(const Model & model, llama_context_params params, const pyllama_context_options &);

    // decode.cpp
    void decode(const pyllama_run * runs, size_t n_runs, const llama_token * tokens,
                const pyllama_flag * abort);
    void encode(const llama_token * tokens, int32_t count, const pyllama_flag * abort);
    void embed(const llama_token * tokens, const int32_t * lengths, size_t n_texts, float * rows,
               size_t width, const pyllama_flag * abort);
    void run_aside(const llama_token * tokens, int32_t count, bool outputs,
                   const pyllama_flag * abort);

    // edits.cpp
    void remove(int32_t seq, int32_t start, int32_t stop, bool approximate);
    void copy(int32_t source, int32_t target, int32_t length);
    void shift(int32_t seq, int32_t start, int32_t stop, int32_t delta, int32_t divisor);
    void restore(int32_t seq, const llama_token * tokens, int32_t count, const uint8_t * state,
                 size_t size);
    void set_adapters(Adapters wanted, bool keep_caches);

    // pages.cpp
    size_t save_page(int32_t seq, int32_t spare, int32_t start, int32_t stop, uint8_t * out,
                     size_t room);
    void load_pages(int32_t seq, int32_t spare, const llama_token * tokens, int32_t count,
                    const pyllama_page * pages, size_t n_pages, const uint8_t * snapshot,
                    size_t snapshot_size);

    // resize.cpp
    void resize(uint32_t n_ctx, bool keep_cache, size_t compute_bytes);

    const Model & model;
    Cache cache;
    Logits logits;
    ContextLoans loans;
    LastStep last_step;

private:
    struct Plan {
        std::vector<Entry> entries;  // the tokens to replay, and then the caller's batch
        size_t replayed = 0;
        std::vector<Checkpoints::Planned> checkpoints;
    };

    // context.cpp
    static llama_context * create(const Model & model, const llama_context_params & params);
    llama_context_params with_callback(llama_context_params params, bool watchable);
    void follow_context();
    void end_planning();
    static bool between_operations(void * context);
    static bool visit_node(ggml_tensor * node, bool ask, void * context);
    bool should_abort() const;
    void compute(const Entry * first, size_t count, bool encode, bool interruptible);
    void compute_watched(const Entry * first, size_t count, bool encode);
    void set_causal(bool causal);

    // decode.cpp
    void require_generation() const;
    void add_entries(std::vector<Entry> & entries, int32_t seq, const llama_token * tokens,
                     int32_t count, int32_t outputs, Entry & next) const;
    Plan plan(const pyllama_run * runs, size_t n_runs, const llama_token * tokens);
    size_t call_size(const Entry * entries, size_t count) const;

    // edits.cpp
    void apply_adapters(bool had_directions);
    void drop_caches();
    void flush(int32_t seq);
    void finish_raw_edits();
    bool can_shift(int32_t seq) const;

    // resize.cpp
    void open();
    void close();
    void require_open() const;

    // The arguments that would let a sequence be longer: none, if the model has no more positions.
    PythonError::Strings length_arguments() const {
        return max_length < max_position ? PythonError::Strings{"n_ctx"} : PythonError::Strings{};
    }

    // What it takes to make the llama_context again.
    llama_context_params params;
    Adapters adapters;

    std::optional<versions::NativeBatch> native_batch;
    Watch watch{*this};
    Threads threads;
    ReservedMemory reserved;
    const size_t n_ubatch;
    const int32_t longest;  // a further limit on a sequence's length, or 0
    const bool for_embeddings, has_encoder;
    const bool embeds_in_parts;  // a text for `embed` need not fit in one micro-batch
    const bool takes_gpu_lock;
    bool keys_can_shift;
    int32_t max_position;

    bool encoded = false;     // an encoder-decoder model has its input
    bool non_causal = false;  // attention is non-causal for the moment, for a picture

    // After some changes, llama.cpp plans its graphs again at the start of the next decode, and
    // reads the model's list of adapters to do so. `compute` then takes that list's lock, and
    // `between_operations` releases it at the first operation, before any Python can run.
    bool will_replan = false;
    std::unique_lock<std::mutex> planning{adapter_list_lock(), std::defer_lock};
    std::thread::id planning_thread;

    const pyllama_flag * abort_flag = nullptr;  // the flag of the caller's `Abort`, if it gave one
    bool may_abort = false;                     // true only during an interruptible `compute`
};

inline Context & context_of(pyllama_context * visible) { return *static_cast<Context *>(visible); }

}  // namespace pyllama
