// Finds what llama.cpp always tokenizes apart from its neighbours: special tokens, and characters
// that SentencePiece spells in bytes. It takes time by the square of their number in a text.
#pragma once

#include <string_view>
#include <unordered_set>
#include <vector>

#include "llama.h"

namespace pyllama {

// Immutable, and so safe from any thread.
class CutPoints {
public:
    CutPoints(const llama_vocab * vocab, int32_t size);

    // Their places in `text`, in order. Control tokens count only with `parse_special`.
    std::vector<std::string_view> find(std::string_view text, bool parse_special) const;

private:
    struct Token {
        std::string_view spelling;
        int32_t attributes;
    };
    std::vector<Token> longest_first;
    std::unordered_set<std::string_view> alphabet;  // of all tokens; empty unless SentencePiece
};

}  // namespace pyllama
