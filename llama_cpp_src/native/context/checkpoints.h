// Checkpoints let a sequence be cut back on a model whose cache cannot go back.
//
// A recurrent state sums up all the tokens so far, and a sliding window forgets the old ones. To
// cut such a sequence would mean decoding it again from its start. A checkpoint is a copy of that
// part of the cache, which llama.cpp calls the partial state, as it was at some earlier length.
//
// Say that a recurrent model is given a prompt of 300 tokens. `plan` asks for checkpoints 72 and 8
// tokens before its end, so the decode stops at 228 and at 292 to `take` them. In the next turn the
// chat template rewrites the last 4 tokens, and the sequence is cut to 296. `load` brings back the
// state at 292, so 4 tokens are replayed instead of 296.
#pragma once

#include <memory>
#include <vector>

#include "context/media_table.h"
#include "context/sequence.h"
#include "versions.h"

namespace pyllama {

constexpr auto PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

std::vector<uint8_t> partial_state(llama_context * context, int32_t seq);
bool load_partial_state(llama_context * context, int32_t seq, const std::vector<uint8_t> & state);

// The checkpoints of all of a context's sequences. It reads the sequences, and never changes them.
class Checkpoints {
public:
    // Why a checkpoint was taken. Saved states carry these numbers.
    enum Kind : int32_t {
        PERIODIC,    // enough tokens had passed since the previous checkpoint
        PROMPT_END,  // shortly before the end of a prompt
        BRANCH,      // where the sequence starts to differ from another
    };
    struct Planned {
        size_t entry;  // the checkpoint is taken just before this entry of the batch is decoded
        Kind kind;
    };

    // With a `max_bytes` of 0, no checkpoint is ever taken.
    Checkpoints(llama_context * const & context, const std::vector<Sequence> & sequences,
                const MediaTable & media, size_t max_bytes, bool on_gpu);

    // Adds to `planned` the checkpoints to take inside a run, which starts at `first_entry`.
    void plan(const pyllama_run & run, const llama_token * tokens, size_t first_entry,
              std::vector<Planned> & planned) const;
    // Copies the sequence's present state, which must be that of its first `length` tokens.
    void take(int32_t seq, int32_t length, Kind kind);
    // Takes the periodic checkpoints that are due, just after these entries have been decoded.
    void take_periodic(const Entry * entries, size_t count);

    // The length of the last checkpoint at or before `length`, or 0 if there is none.
    int32_t last_within(int32_t seq, int32_t length) const;
    // Loads that checkpoint into llama.cpp. Returns its length, or 0 if nothing was loaded.
    int32_t load(int32_t seq, int32_t length);

    // The lengths of those before `length` at which a later text is likely to part from this one.
    // A periodic one counts only if it is the last, in case the end of an answer is rewritten.
    std::vector<int32_t> likely_cuts(int32_t seq, int32_t length) const;
    // The bytes of the checkpoint at just this length, or null.
    const std::vector<uint8_t> * state_at(int32_t seq, int32_t length) const;

    void drop_after(int32_t seq, int32_t length);
    void copy(int32_t source, int32_t target) { by_sequence[target] = by_sequence[source]; }

    // The CKPT section of a saved state. `save` returns its size, and writes unless `out` is null.
    size_t save(int32_t seq, uint8_t * out) const;
    void restore(int32_t seq, const uint8_t * bytes, size_t size);

private:
    struct Checkpoint {
        int32_t length;
        Kind kind;
        int64_t serial;  // rises with each checkpoint taken, and stays the same in a copy
        std::shared_ptr<const std::vector<uint8_t>> state;
    };

    const Checkpoint * find(int32_t seq, int32_t length) const;
    int32_t latest(int32_t seq) const;
    void keep(int32_t seq, int32_t length, Kind kind, std::vector<uint8_t> state);
    size_t total_bytes() const;

    llama_context * const & context;  // the Cache's, which a resize replaces
    const std::vector<Sequence> & sequences;
    const MediaTable & media;
    const size_t max_bytes;
    const int32_t period;
    std::vector<std::vector<Checkpoint>> by_sequence;  // each in order of length
    int64_t next_serial = 0;
};

}  // namespace pyllama
