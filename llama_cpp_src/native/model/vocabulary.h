// A model's tokens as flat tables, read once so that no hot loop asks llama.cpp for them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "llama.h"

namespace pyllama {

// It never changes, so any thread may use it.
class Vocabulary {
public:
    explicit Vocabulary(const llama_vocab * vocab);

    const llama_vocab * const vocab;
    const int32_t size;

    // The token's bytes; for a control token, its spelling, such as "<|im_end|>".
    std::string_view piece(llama_token token) const {
        return {bytes.data() + offsets[token], offsets[token + 1] - offsets[token]};
    }
    // What the token adds to generated text: nothing, if it is a control token.
    std::string_view text(llama_token token) const { return control[token] ? "" : piece(token); }
    bool is_control(llama_token token) const { return control[token]; }
    bool ends_generation(llama_token token) const { return ending[token]; }
    const std::vector<llama_token> & endings() const { return ending_tokens; }

    void check(int64_t token) const;  // throws ValueError for an id out of range

    // llguidance's index of the tokens. constraints/lark.cpp sets it atomically on first use.
    mutable std::shared_ptr<void> llguidance_tokenizer;

private:
    friend struct Model;  // which gives Python pointers to `bytes` and `offsets`
    std::string bytes;
    std::vector<size_t> offsets;
    std::vector<bool> control, ending;
    std::vector<llama_token> ending_tokens;
};

}  // namespace pyllama
