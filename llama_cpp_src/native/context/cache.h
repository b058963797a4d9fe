// The tokens of each sequence, and the one record of which of them llama.cpp's memory holds.
//
// The tokens are the truth, and the memory is a cache of a prefix of them. Where the cache cannot
// follow an edit or a failure, it is cut back, and the next decode of that sequence replays the
// missing tokens. Say that a sequence has 10 tokens, all cached, and that those at 3 and 4 are
// removed. The cells after them were computed from the removed tokens, so the sequence is left with
// 8 tokens of which 3 are cached. Its next decode first replays the other 5.
//
// The record is kept in C++ so that a decode releases the GIL only once, and so that no
// KeyboardInterrupt can land between a change to the memory and its entry in the record.
#pragma once

#include <vector>

#include "context/checkpoints.h"
#include "context/media_table.h"
#include "context/sequence.h"

namespace pyllama {

// Nothing here decodes. Only `sequence` and `usable_length` check that a sequence id exists.
class Cache {
public:
    Cache(llama_context * context, const llama_context_params & params, size_t max_checkpoint_bytes,
          bool on_gpu);
    Cache(const Cache &) = delete;
    // Moves to another llama_context, or to none. The caller then loads the cells, or clears.
    void follow(llama_context * next);
    // For cells that were loaded into a larger cache, whose windowed layers may not have grown.
    void unshare_windows();

    Sequence & sequence(int32_t seq);
    // How many of the sequence's tokens the next decode will find in the cache.
    int32_t usable_length(int32_t seq) { return sequence(seq).cached * !holds_nan; }
    // How many tokens llama.cpp says that it holds, whatever the record says.
    int32_t length_in_memory(int32_t seq) const;
    // Whether part of the cache is a recurrent state or a window, which cannot be cut into pages.
    bool needs_snapshots() const { return recurrent || window > 0; }
    // Whether the cache can serve the first `length` tokens once the rest is cut off.
    bool can_rewind(int32_t seq, int32_t length) const;

    // Cuts the cache back to `length`, or else to a checkpoint, or else to nothing. Tokens stay.
    void rewind(int32_t seq, int32_t length);
    // Cuts both the cache and the tokens.
    void truncate(int32_t seq, int32_t length);
    // A copy of the sequence's recurrent state, or nothing if its cache can be cut without one.
    std::vector<uint8_t> state_before_draft(int32_t seq);
    // Like `truncate`, just after a decode. A recurrent state goes back to `before` that decode.
    void remove_draft(int32_t seq, int32_t length, const std::vector<uint8_t> & before);
    // Makes `target` a copy of the first `length` tokens of `source`.
    void copy(int32_t source, int32_t target, int32_t length);
    // Empties the memory, so that every sequence is replayed.
    void clear();
    // For a sequence whose cells no longer match its tokens. The tokens become unknown, and the
    // sequence ends where llama.cpp says that it does.
    void forget_tokens(int32_t seq);
    // Records that other sequences may have all the cells that this one has now.
    void mark_shared(int32_t seq);

    llama_context * context;
    llama_memory_t memory;  // null if the model only encodes
    const int32_t window;   // the length of sliding-window attention, or 0
    const bool recurrent;   // a hybrid model counts too
    const bool unified;     // all sequences take their cells from one pool
    std::vector<Sequence> sequences;
    MediaTable media;
    Checkpoints checkpoints;
    // Set once an output was NaN. Attention multiplies the cells that it masks by zero, and NaN
    // times zero is NaN, so such a cell would spoil other sequences until the memory is zeroed.
    bool holds_nan = false;

private:
    void set_cached(int32_t seq, int32_t count);
    bool rewind_to_checkpoint(int32_t seq, int32_t length);
    bool cut_to_partial_state(int32_t seq, int32_t loaded);
    // Whether the windowed layers have room for little more than each sequence's window.
    bool small_window() const;
    void unshare_window(int32_t seq);

    const bool swa_full;
    int64_t next_block = 0;
};

}  // namespace pyllama
