#include "sampling/forced.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace pyllama {
namespace {

// What a batch costs on the CPU, where decoding a single token costs 1. A batch of 2 to 4 tokens
// takes 2 to 2.6, and one of 8 takes 3.5. On a GPU, shorter and more doubtful drafts would pay too.
constexpr double COST_OF_A_BATCH = 1.7, COST_OF_A_DRAFTED_TOKEN = 0.27;
// The chance of a right guess is estimated as if this many had been right beforehand.
constexpr double ASSUMED_RIGHT = 4;
// With each new guess, the weight of the earlier ones is multiplied by this.
constexpr double DECAY = 0.97;

constexpr size_t LONGEST_TEXT = 128;  // in bytes
// Only a very ambiguous grammar takes this long to find its forced text.
constexpr auto LONGEST_SEARCH = std::chrono::milliseconds(100);

bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

// The length of draft that is expected to draw the most tokens for its cost, if each token is right
// with this `chance`. It is 0 unless some length beats single steps by a tenth.
size_t best_length(size_t available, double chance) {
    size_t best = 0;
    double best_rate = 1.1, drawn = 1, all_right = 1;
    for (size_t length = 1; length <= available; length++) {
        drawn += all_right *= chance;
        const double rate = drawn / (COST_OF_A_BATCH + COST_OF_A_DRAFTED_TOKEN * length);
        if (rate > best_rate) best = length, best_rate = rate;
    }
    return best;
}

}  // namespace

// The byte that must come next, or that very likely will. Nothing, if there is a real choice.
std::optional<char> ForcedTokens::next_byte(Constraint & constraint, const JsonLayout & layout) {
    const Vocabulary & vocabulary = model.vocabulary;
    if (token_of_byte.empty()) {
        token_of_byte.assign(256, LLAMA_TOKEN_NULL);
        for (llama_token token = 0; token < vocabulary.size; token++) {
            const std::string_view text = vocabulary.text(token);
            const bool ends = vocabulary.ends_generation(token);
            if (ends || text.size() == 1) probes.push_back({token});
            if (!ends && text.size() == 1) token_of_byte[uint8_t(text[0])] = token;
        }
    }
    for (llama_token_data & probe : probes) probe.logit = 0;
    constraint.mask(probes.data(), probes.size());
    std::string spaces, others;
    for (const llama_token_data & probe : probes) {
        if (probe.logit < 0) continue;
        if (vocabulary.ends_generation(probe.id)) return {};
        const char byte = vocabulary.text(probe.id)[0];
        std::string & kind = JsonLayout::is_space(byte) ? spaces : others;
        if (kind.find(byte) == kind.npos) kind += byte;
    }
    // A JSON string may spell any character as an escape, but a model hardly ever does so.
    if (layout.inside_string() && others.size() + spaces.size() == 2) {
        others.erase(std::remove(others.begin(), others.end(), '\\'), others.end());
    }
    const std::string allowed = spaces + others;
    if (allowed.size() == 1) return allowed[0];
    // If the only choice is over white space, expect what the model has written so far.
    const std::optional<char> usual = others.size() == 1 ? layout.towards(others[0]) : std::nullopt;
    return usual && allowed.find(*usual) != allowed.npos ? usual : std::nullopt;
}

ForcedTokens::Text ForcedTokens::forced_text(Constraint & constraint) {
    std::optional<char> byte = next_byte(constraint, layout);
    if (!byte || continues_character(*byte)) return {};
    const auto deadline = std::chrono::steady_clock::now() + LONGEST_SEARCH;
    const std::unique_ptr<Constraint> ahead = constraint.clone();
    JsonLayout layout_ahead = layout;
    std::string text;
    while (byte && text.size() < LONGEST_TEXT && std::chrono::steady_clock::now() < deadline) {
        text += *byte;
        layout_ahead.push(*byte);
        ahead->accept(token_of_byte[uint8_t(*byte)]);
        byte = next_byte(*ahead, layout_ahead);
    }
    if (text.empty()) return {};
    const char last = text.back();
    if (last & 0x80) {  // the last character may be incomplete, which no tokenizer takes
        while (continues_character(text.back())) text.pop_back();
        text.pop_back();
    }
    // Vocabularies seldom join an opening quote, a colon or a closing brace with what follows.
    const bool before_value = layout_ahead.inside_string() ? last == '"' : last == ':';
    return {text, !before_value && last != '}'};
}

std::vector<llama_token> ForcedTokens::tokens_of(const std::string & text) const {
    // SentencePiece puts a space before a text, so its tokens would not spell `text`. The second
    // try lets a newline take that space, and keeps only the tokens after it.
    for (const std::string & padded : {text, "\n" + text}) {
        std::vector<llama_token> tokens(padded.size() + 4);
        const int32_t count = pyllama_tokenize(&model, padded.data(), padded.size(), tokens.data(),
                                               tokens.size(), false, false);
        tokens.resize(std::max(count, 0));
        std::string spelled;
        auto first = tokens.end();
        while (first != tokens.begin() && spelled.size() < text.size()) {
            spelled.insert(0, model.vocabulary.text(*--first));
        }
        if (spelled == text) return {first, tokens.end()};
    }
    return {};
}

std::vector<llama_token> ForcedTokens::draft(Constraint & constraint, size_t room) {
    if (room == 0 || constraint.idle()) return {};
    if (!expected) {
        expected.emplace();
        try {
            const Text text = forced_text(constraint);
            if (!text.bytes.empty()) expected = tokens_of(text.bytes);
            if (text.may_merge && !expected->empty()) expected->pop_back();
        } catch (const std::exception &) {
            // A guess must not fail the request. If sampling goes that way, it meets the error.
        }
    }
    const double chance = (right + ASSUMED_RIGHT) / (right + ASSUMED_RIGHT + wrong);
    const size_t length = best_length(std::min(room, expected->size()), chance);
    return {expected->begin(), expected->begin() + length};
}

void ForcedTokens::accept(llama_token token) {
    for (const char byte : model.vocabulary.text(token)) layout.push(byte);
    if (!expected || expected->empty()) return expected.reset();
    const bool guessed = expected->front() == token;
    right = right * DECAY + guessed;
    wrong = wrong * DECAY + !guessed;
    expected->erase(expected->begin());
    if (!guessed || expected->empty()) expected.reset();
}

void ForcedTokens::reset() {
    layout = {};
    expected.reset();
    right = wrong = 0;
}

}  // namespace pyllama
