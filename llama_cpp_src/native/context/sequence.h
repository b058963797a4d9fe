// One sequence of a context: its tokens, and which cells of the cache hold them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "llama.h"

namespace pyllama {

// The first `count` cells of a block, which is a run of cells that one sequence computed.
struct Span {
    int64_t block;
    int32_t count;
};

struct Checkpoint {
    enum Kind : int32_t { PERIODIC, PROMPT_END, BRANCH };  // saved states carry these numbers

    int32_t length;
    Kind kind;
    int64_t serial;
    std::shared_ptr<const std::vector<uint8_t>> state;
};

struct Sequence {
    std::vector<llama_token> tokens;  // by position; LLAMA_TOKEN_NULL where not known
    std::vector<llama_token> known_prefix;  // of unknown tokens, should a raw call cut back to it
    int32_t cached = 0;
    // From here on the cache remembers tokens that an approximate removal took out; or -1.
    int32_t approximate_from = -1;
    std::vector<Span> shared;  // its first cells, which others may have too; the rest are its own
    std::vector<Checkpoint> checkpoints;  // by length, and none past `cached`

    int32_t length() const { return int32_t(tokens.size()); }
    bool replayable() const { return tokens.empty() || tokens[0] != LLAMA_TOKEN_NULL; }

    int32_t own_cells() const {
        int32_t count = cached;
        for (const Span & span : shared) count -= span.count;
        return count;
    }

    const Checkpoint * checkpoint_before(int32_t length) const {
        const auto found = std::find_if(checkpoints.rbegin(), checkpoints.rend(),
                                        [=](auto & each) { return each.length <= length; });
        return found == checkpoints.rend() ? nullptr : &*found;
    }

    void set_cached(int32_t count) {
        cached = count;
        if (count <= approximate_from) approximate_from = -1;
        known_prefix.resize(std::min<size_t>(known_prefix.size(), count));
        share_at_most(count);
        drop_checkpoints_after(count);
    }

    void drop_checkpoints_after(int32_t length) {
        while (!checkpoints.empty() && checkpoints.back().length > length) checkpoints.pop_back();
    }

    void share_at_most(int32_t count) {
        for (Span & span : shared) count -= span.count = std::min(span.count, count);
        while (!shared.empty() && shared.back().count == 0) shared.pop_back();
    }
};

// Counts the cells of distinct sequences, those that they share once.
struct CellCount {
    int32_t total = 0;
    std::unordered_map<int64_t, int32_t> counted;  // by block

    void add(const Sequence & sequence, int32_t length) {
        for (const Span & span : sequence.shared) {
            const int32_t count = std::min(span.count, length);
            int32_t & before = counted[span.block];
            total += std::max(count - before, 0);
            before = std::max(before, count);
            length -= count;
        }
        total += length;
    }
};

}  // namespace pyllama
