// Keeps a context's record true while its raw pointer is on loan, as in `with ctx.pointer()`.
//
// The guard reports each raw call that may change the context (guard/raw_calls.h). The memory is
// left as the call made it, and only the record changes. Say that a sequence has 10 tokens:
//
// - llama_memory_seq_rm(memory, 0, 6, -1) cuts it to 6. The cells that are left did not change, so
//   the record keeps the first 6 tokens.
// - llama_decode then adds 2. The record has 8 cells and marks their tokens as unknown. Decoding
//   can go on from there, but the sequence cannot be replayed.
// - A second cut to 6 makes the tokens known again, since they were kept as `known_prefix`.
#pragma once

#include <unordered_map>
#include <vector>

#include "context/cache.h"
#include "context/logits.h"
#include "guard/raw_calls.h"

namespace pyllama {

class ContextLoans final : Lender {
public:
    // It sets the `raw_` fields of `visible`. A context for embeddings keeps no sequences.
    ContextLoans(pyllama_context & visible, Cache & cache, Logits & logits, bool for_embeddings)
        : visible(visible), cache(cache), logits(logits),
          n_tracked(cache.memory && !for_embeddings ? cache.sequences.size() : 0) {}

    // Called when a loan begins and when it ends. It finds the changes that the guard did not
    // report, such as those of a call through ctypes.
    void resync(bool loan_begins);
    // Called for the context's own computations, so that `resync` does not take them for raw ones.
    void note_own_compute() { work_explained = true; }
    // Called when the weights change, after which no earlier state matches its tokens.
    void forget_saved_states() { last_saves.clear(); }

    // llama.cpp carries out a raw shift or copy only in its next decode. This is a sequence that
    // waits for that, or -1.
    int32_t pending_edit() const { return pending_seq; }
    void clear_pending_edit() { pending_seq = -1; }

private:
    // What a sequence held when a raw call saved it, so that it is recognized if it is loaded back.
    struct SavedState {
        size_t hash;
        std::vector<llama_token> tokens;
        int32_t approximate_from;
    };

    void before(const RawCall &) override;
    void after(const RawCall &) override;
    int32_t first_change(const RawCall &, int32_t seq) const;
    void update_record(int32_t seq, int32_t changed_from);
    void recognize_saved_state(int32_t seq);
    size_t state_hash(int32_t seq) const;

    pyllama_context & visible;
    Cache & cache;
    Logits & logits;
    const int32_t n_tracked;  // how many sequences there are to follow

    int open_loans = 0;
    int32_t pending_seq = -1;
    std::unordered_map<int32_t, SavedState> last_saves;  // by sequence
    std::vector<size_t> hashes_before_load;  // by sequence
    double work_at_resync = 0;  // the sum of llama.cpp's performance counters at the last resync
    bool work_explained = true;  // whether a call that we saw may have changed them since then
};

}  // namespace pyllama
