// The media chunks, which are tiles of pictures and rows of embeddings, in a context's sequences.
//
// A token's *index* is its place in the sequence, and each index takes one cell of the cache. Its
// *position* is what llama.cpp goes by. With M-RoPE a chunk takes many cells and few positions, so
// the two differ. Here a chunk with the id -2 has 4 tokens and takes 2 positions:
//
//     tokens    15  16  -2  -2  -2  -2  17
//     index      0   1   2   3   4   5   6
//     position   0   1   (2 and 3)       4
//
// So position(tokens, 6) is 4, length(tokens, 4) is 7, and round_down(tokens, 5) is 2.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "pyllama.h"

namespace pyllama {

inline bool is_media(llama_token token) { return token < LLAMA_TOKEN_NULL; }

class MediaTable {
public:
    using Tokens = std::vector<llama_token>;

    void add(const pyllama_media * media) { by_id[media->id] = media; }
    bool has(llama_token id) const { return by_id.count(id); }
    // Drops the chunks with other ids than these, and returns the ids of those that are left.
    Tokens keep_only(const std::unordered_set<llama_token> & ids);

    // The chunk that these tokens start with. Throws unless they have all of it.
    const pyllama_media & chunk_at(const llama_token * tokens, size_t count) const;
    // `length` itself, unless a cut there would split a chunk. Then it is the start of that chunk.
    int32_t round_down(const llama_token * tokens, int32_t length) const;
    // Throws if a cut at `length` would split a chunk.
    void check_cut(const Tokens & tokens, int32_t length) const;
    // The position of the token at `index`, which may be past the end of `tokens`.
    llama_pos position(const Tokens & tokens, int32_t index) const;
    // How many of the tokens a cache holds, given that its highest position is `last`.
    int32_t length(const Tokens & tokens, llama_pos last) const;

private:
    std::unordered_map<llama_token, const pyllama_media *> by_id;
};

}  // namespace pyllama
