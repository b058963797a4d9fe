// Finds the places where a long text can be cut without changing its tokens.
//
// llama.cpp always tokenizes two things apart from their neighbours: special tokens, and characters
// that a SentencePiece vocabulary can only spell in bytes. Its time grows with the square of their
// number in a text, so tokenize.cpp gives it the text in parts that are cut at these points.
//
// In "<|im_start|>user\nHi<|im_end|>", with `parse_special`, the cut points are "<|im_start|>" and
// "<|im_end|>". Without it there are none, because those are then plain text.
#pragma once

#include <string_view>
#include <unordered_set>
#include <vector>

#include "llama.h"

namespace pyllama {

// It never changes, so any thread may use it.
class CutPoints {
public:
    CutPoints(const llama_vocab * vocab, int32_t size);

    // The cut points, in order, as views into `text`. Control tokens count only with
    // `parse_special`.
    std::vector<std::string_view> find(std::string_view text, bool parse_special) const;

private:
    struct Token {
        std::string_view spelling;
        int32_t attributes;
    };
    std::vector<Token> longest_first;  // the special tokens
    // Every character that occurs in some token. It is empty unless the vocabulary is
    // SentencePiece.
    std::unordered_set<std::string_view> alphabet;
};

}  // namespace pyllama
