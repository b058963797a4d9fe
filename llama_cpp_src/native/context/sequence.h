// One sequence of a context: its tokens, and which cells of the cache hold them.
//
// In a unified cache, a copy of a sequence shares the original's cells. Say that sequence 0 has 100
// tokens, that the first 60 are copied to sequence 1, and that 10 more are decoded there:
//
//     sequence 0: cached = 100, shared = [{block 0, 100}]
//     sequence 1: cached =  70, shared = [{block 0, 60}], and 10 cells of its own
//
// CellCount then finds that the two take 110 cells.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "llama.h"

namespace pyllama {

// The first `count` cells of a block. A block is a run of cells that one sequence computed, and it
// gets its number when it is first shared.
struct Span {
    int64_t block;
    int32_t count;
};

struct Sequence {
    // All LLAMA_TOKEN_NULL if they are unknown, as they are once positions have been edited.
    std::vector<llama_token> tokens;
    // While the tokens are unknown, these first ones are still known. If a raw call cuts the
    // sequence back to them, it can be replayed again.
    std::vector<llama_token> known_prefix;
    // How many of the tokens llama.cpp's memory holds. The next decode replays the others.
    int32_t cached = 0;
    // From this index on, the cells were computed beside tokens that an approximate removal has
    // since taken out. It is -1 if the cache is exact.
    int32_t approximate_from = -1;
    // An engine's sequences have different numbers here if nothing may pass between them.
    int64_t scope = 0;
    // The length at which it will part from a text that is not in the context, or 0.
    int32_t expected_branch = 0;
    // The first cells, which other sequences may have too. The cells after them are its own.
    std::vector<Span> shared;

    int32_t length() const { return int32_t(tokens.size()); }
    bool replayable() const { return tokens.empty() || tokens[0] != LLAMA_TOKEN_NULL; }

    int32_t own_cells() const {
        int32_t count = cached;
        for (const Span & span : shared) count -= span.count;
        return count;
    }

    void share_at_most(int32_t count) {
        for (Span & span : shared) count -= span.count = std::min(span.count, count);
        while (!shared.empty() && shared.back().count == 0) shared.pop_back();
    }
};

// Adds up the cells of several distinct sequences. A cell that they share is counted once.
struct CellCount {
    int32_t total = 0;
    std::unordered_map<int64_t, int32_t> counted;  // how many cells of each block are in `total`

    // Adds the cells of the sequence's first `length` tokens.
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
