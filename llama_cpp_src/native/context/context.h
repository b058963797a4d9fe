// A llama_context with the one record of what its cache holds.
//
// The tokens of each sequence are the truth, and llama.cpp's memory is a cache of a prefix of them.
// Where the cache cannot follow an edit or a failure it is dropped, and the next decode of that
// sequence replays the tokens. The record is kept here and not in Python so that a decode is one
// release of the GIL, and so that no KeyboardInterrupt can land between a change and its entry.
#pragma once

#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "context/media_table.h"
#include "context/reserved_memory.h"
#include "context/sequence.h"
#include "context/threads.h"
#include "guard/exit.h"
#include "guard/python_error.h"
#include "guard/raw_calls.h"
#include "model/model.h"
#include "pyllama.h"
#include "versions.h"

namespace pyllama {

using versions::Entry;

class Context final : public pyllama_context, FreedAtExit, Lender {
public:
    Context(const Model & model, llama_context_params params, const pyllama_context_options &);

    const Model & model;
    MediaTable media;

    // decode.cpp
    void decode(const pyllama_run * runs, size_t n_runs, const llama_token * tokens,
                const int32_t * abort);
    const float * logits(int64_t index);
    void encode(const llama_token * tokens, int32_t count, const int32_t * abort);

    // embed.cpp
    void embed(const llama_token * tokens, const int32_t * lengths, size_t n_texts, float * rows,
               size_t width, const int32_t * abort);

    // memory.cpp
    Sequence & sequence(int32_t seq);
    int32_t cached(int32_t seq) { return sequence(seq).cached * !holds_nan; }
    bool can_rewind(int32_t seq, int32_t length);
    void truncate(int32_t seq, int32_t length);  // keeps the logits; an edit calls forget_logits
    void remove(int32_t seq, int32_t start, int32_t stop, bool approximate);
    void copy(int32_t source, int32_t target, int32_t length);
    void shift(int32_t seq, int32_t start, int32_t stop, int32_t delta, int32_t divisor);
    void restore(int32_t seq, const llama_token * tokens, int32_t count, const uint8_t * cache,
                 size_t size);
    void set_adapters(llama_adapter_lora ** adapters, float * scales, size_t count, bool keep_caches);

    // context_loans.cpp
    void resync(bool loan_begins);

    // checkpoints.cpp
    size_t save_checkpoints(int32_t seq, uint8_t * out);  // with no `out`, only their size
    void restore_checkpoints(int32_t seq, const uint8_t * bytes, size_t size);

    // step.cpp
    std::vector<std::vector<llama_token>> sampled;  // by run, in the last step
    std::chrono::steady_clock::time_point step_ended;
    std::thread::id step_thread;

private:
    struct PlannedCheckpoint {
        size_t entry;  // it is taken just before this one is decoded
        Checkpoint::Kind kind;
    };
    struct Plan {
        std::vector<Entry> entries;  // `replayed` of them, then the caller's batch
        size_t replayed = 0;
        std::vector<PlannedCheckpoint> checkpoints;
    };

    static bool should_abort(void * context);

    void require_generation() const;
    const char * or_raise_n_ctx() const {  // no advice to a model that has no more positions
        return max_length < max_position ? ", or raise n_ctx" : "";
    }
    void add_entries(std::vector<Entry> & entries, int32_t seq, const llama_token * tokens,
                     int32_t count, int32_t outputs, Entry & next) const;
    Plan plan(const pyllama_run * runs, size_t n_runs, const llama_token * tokens);
    void compute(const Entry * first, size_t count, bool encode, bool interruptible);
    void set_causal(bool causal);
    void forget_logits(const char * why);

    // batching.cpp
    size_t call_size(const Entry * entries, size_t count) const;  // of the next call to llama.cpp
    double attention_cost(const Entry * entries, size_t count) const;
    double cells_seen(const Entry * entries, size_t count) const;

    // checkpoints.cpp
    void plan_checkpoints(const pyllama_run & run, const llama_token * tokens, size_t entry,
                          std::vector<PlannedCheckpoint> & planned) const;
    void take_periodic_checkpoints(const Entry * entries, size_t count);
    void take_checkpoint(int32_t seq, int32_t length, Checkpoint::Kind kind);
    void keep_checkpoint(int32_t seq, int32_t length, Checkpoint::Kind, std::vector<uint8_t> state);
    bool rewind_to_checkpoint(int32_t seq, int32_t length);
    size_t checkpoint_bytes() const;
    std::vector<uint8_t> partial_state(int32_t seq);
    bool load_partial_state(int32_t seq, const std::vector<uint8_t> & state);

    // context_loans.cpp
    void before(const RawCall &) override;
    void after(const RawCall &) override;
    int32_t first_change(const RawCall &, int32_t seq);
    void follow(int32_t seq, int32_t changed_from);
    void recognize_saved_state(int32_t seq);
    void mark_shared(int32_t seq);
    void finish_raw_edits();
    size_t state_hash(int32_t seq);
    bool has_sequences() const { return memory && !for_embeddings; }

    int32_t cache_length(int32_t seq) const;  // by llama.cpp's word
    void rewind(int32_t seq, int32_t length);
    void drop_caches();
    void flush(int32_t seq);
    bool can_shift(int32_t seq);
    void adopt_positions(int32_t seq);

    const std::unique_ptr<llama_context, void (*)(llama_context *)> owned;
    versions::NativeBatch native_batch;
    Threads threads;
    ReservedMemory reserved;
    const llama_memory_t memory;
    const size_t n_batch, n_ubatch;
    const int32_t window;  // of sliding-window attention, or 0
    const bool recurrent, unified, for_embeddings, has_encoder, serialize;
    const size_t max_checkpoint_bytes;
    bool small_window;  // the windowed layers have room for little more than each sequence's window
    bool keys_can_shift;
    int32_t max_position;
    bool encoded = false;
    bool embeds_in_parts;  // a text need not lie in one micro-batch
    bool non_causal = false;  // for now, for a picture
    // llama.cpp plans its graphs anew at the start of the next decode, and reads the model's list of
    // adapters for that. The lock is held until the first operation, where Python may run.
    bool replans = false;
    std::unique_lock<std::mutex> planning{adapter_list_lock(), std::defer_lock};
    std::thread::id planning_thread;
    bool holds_nan = false;  // which times zero is NaN, so it would outlive its sequence
    std::vector<Sequence> sequences;
    int64_t blocks = 0, checkpoints_taken = 0;

    struct RawSave {
        size_t hash;
        std::vector<llama_token> tokens;
        int32_t approximate_from;
    };
    std::unordered_map<int32_t, RawSave> last_raw_saves;  // by sequence
    int open_loans = 0;
    std::vector<size_t> hashes_before_load;
    int32_t put_off = -1;  // a sequence whose raw shift or copy llama.cpp has yet to carry out
    double work_at_resync = 0;   // the sum of llama.cpp's counters
    bool work_explained = true;  // by a call that was seen since then

    Plan last;
    size_t last_chunk = 0;              // the first entry whose logits llama.cpp still has
    std::vector<float> earlier_logits;  // of the outputs before that
    const char * no_logits = "nothing has been decoded yet";

    const int32_t * abort_flag = nullptr;
    bool watching = false;
};

inline PythonError damaged_logits() {
    return PythonError("NativeError", "the logits hold NaN or infinity: the model file is damaged, or "
                   "an adapter or a context setting is out of range");
}

inline Context & context_of(pyllama_context * head) { return *static_cast<Context *>(head); }

}  // namespace pyllama
