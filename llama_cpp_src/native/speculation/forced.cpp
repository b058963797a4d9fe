#include "speculation/forced.h"

#include <algorithm>
#include <chrono>

namespace pyllama {
namespace {

// A model may spell the text in other tokens, or choose other white space.
constexpr float CHANCE = 0.96;

constexpr size_t LONGEST_TEXT = 128;  // in bytes
// Only a very ambiguous grammar takes this long to find its forced text.
constexpr auto LONGEST_SEARCH = std::chrono::milliseconds(100);

bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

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

std::vector<pyllama_guess> ForcedTokens::guesses(Constraint & constraint) {
    if (constraint.idle()) return {};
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
    std::vector<pyllama_guess> guesses;
    for (const llama_token token : *expected) guesses.push_back({token, CHANCE});
    return guesses;
}

void ForcedTokens::accept(llama_token token) {
    for (const char byte : model.vocabulary.text(token)) layout.push(byte);
    if (!expected || expected->empty()) return expected.reset();
    const bool guessed = expected->front() == token;
    expected->erase(expected->begin());
    if (!guessed || expected->empty()) expected.reset();
}

void ForcedTokens::reset() {
    layout = {};
    expected.reset();
}

}  // namespace pyllama
