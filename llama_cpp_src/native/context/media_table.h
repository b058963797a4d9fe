// The media chunks that a context's sequences hold, and where tokens lie among them.
//
// A token's index is its place in the sequence, and the cell that it takes. Its position is what
// llama.cpp goes by. With M-RoPE a picture takes many cells and few positions, so the two differ.
#pragma once

#include <unordered_map>
#include <vector>

#include "pyllama.h"

namespace pyllama {

inline bool is_media(llama_token token) { return token < LLAMA_TOKEN_NULL; }

class MediaTable {
public:
    using Tokens = std::vector<llama_token>;

    void add(const pyllama_media * media) { by_id[media->id] = media; }
    bool has(llama_token id) const { return by_id.count(id); }
    void drop(llama_token id) { by_id.erase(id); }

    // The chunk that these tokens start with. Throws unless they have all of it.
    const pyllama_media & chunk_at(const llama_token * tokens, size_t count) const;
    // `length`, or the start of the chunk that it would cut.
    int32_t round_down(const llama_token * tokens, int32_t length) const;
    void check_cut(const Tokens & tokens, int32_t length) const;
    llama_pos position(const Tokens & tokens, int32_t index) const;
    // How many of the tokens a cache has whose highest position is `last`.
    int32_t length(const Tokens & tokens, llama_pos last) const;

private:
    std::unordered_map<llama_token, const pyllama_media *> by_id;
};

}  // namespace pyllama
