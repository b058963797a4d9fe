#include "model/cut_points.h"

#include <algorithm>
#include <cctype>

namespace pyllama {
namespace {

constexpr int32_t CONTROL = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN;

bool is_space(unsigned char byte) { return std::isspace(byte); }

std::string_view take_character(std::string_view & text) {
    size_t size = 1;
    while (size < text.size() && (text[size] & 0xc0) == 0x80) size++;
    const std::string_view character = text.substr(0, size);
    text.remove_prefix(size);
    return character;
}

}  // namespace

CutPoints::CutPoints(const llama_vocab * vocab, int32_t size) {
    const bool spells_bytes = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_SPM;
    if (spells_bytes) alphabet.insert(" ");  // tokens spell a space as U+2581
    for (llama_token token = 0; token < size; token++) {
        std::string_view spelling = llama_vocab_get_text(vocab, token);
        const int32_t attributes = llama_vocab_get_attr(vocab, token);
        if (attributes & (CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED)) {
            longest_first.push_back({spelling, attributes});
        }
        while (spells_bytes && !spelling.empty()) alphabet.insert(take_character(spelling));
    }
    // This is the unstable sort that llama.cpp uses, so that tokens of equal length come out in the
    // same order as there. The order decides which of two overlapping tokens is found.
    std::sort(longest_first.begin(), longest_first.end(), [](const Token & a, const Token & b) {
        return a.spelling.size() > b.spelling.size();
    });
}

std::vector<std::string_view> CutPoints::find(std::string_view text, bool parse_special) const {
    // Like llama.cpp, take the special tokens longest first. Each is looked for only in the
    // stretches of text that no earlier token has claimed.
    std::vector<std::string_view> found, unclaimed{text}, remaining;
    for (const auto & [spelling, attributes] : longest_first) {
        if (!parse_special && (attributes & CONTROL)) continue;
        if (spelling.empty() || text.find(spelling) == text.npos) continue;
        remaining.clear();
        for (std::string_view rest : unclaimed) {
            for (size_t start; (start = rest.find(spelling)) != rest.npos;) {
                std::string_view before = rest.substr(0, start);
                found.push_back(rest.substr(start, spelling.size()));
                rest.remove_prefix(start + spelling.size());
                if (attributes & LLAMA_TOKEN_ATTR_LSTRIP) {
                    while (!before.empty() && is_space(before.back())) before.remove_suffix(1);
                }
                if (attributes & LLAMA_TOKEN_ATTR_RSTRIP) {
                    while (!rest.empty() && is_space(rest.front())) rest.remove_prefix(1);
                }
                if (!before.empty()) remaining.push_back(before);
            }
            if (!rest.empty()) remaining.push_back(rest);
        }
        unclaimed.swap(remaining);
    }
    for (std::string_view rest : unclaimed) {
        while (!alphabet.empty() && !rest.empty()) {
            const std::string_view character = take_character(rest);
            if (!alphabet.count(character)) found.push_back(character);
        }
    }
    std::sort(found.begin(), found.end(), [](auto a, auto b) { return a.data() < b.data(); });
    return found;
}

}  // namespace pyllama
