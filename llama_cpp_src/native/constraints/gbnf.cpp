// A GBNF grammar as a constraint. recognizer.h matches bytes, and this file applies it to tokens.
//
// A grammar can allow a token in two ways: as *text*, by its bytes, or by a *reference* such as
// `<|im_end|>` or `<[42]>`, which matches the token's id. With `root ::= "yes" | "no"`, the tokens
// "y", "yes" and "n" are allowed at the start, as text. A token that ends generation is allowed
// only once a whole word has been written.
#include "constraints/constraint.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "constraints/recognizer.h"
#include "guard/python_error.h"

namespace pyllama {
namespace {

using gbnf::Lookahead;
using gbnf::Op;
using Row = Lookahead::Row;

// Checks that the text stays valid UTF-8 across tokens. The characters that a grammar spells are
// valid as compiled, but a reference can match a token that is only part of a character.
struct Utf8 {
    int missing = 0;                  // how many bytes the current character still needs
    uint8_t low = 0x80, high = 0xBF;  // the range of the next of those bytes

    // The state after `text`, or nothing if the text is invalid here.
    std::optional<Utf8> after(std::string_view text) const {
        Utf8 now = *this;
        for (const uint8_t byte : text) {
            if (now.missing) {
                if (byte < now.low || byte > now.high) return {};
                now = {now.missing - 1};
            } else if (byte >= 0x80) {
                if (byte < 0xC2 || byte > 0xF4) return {};
                now.missing = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
                now.low = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
                now.high = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
            }
        }
        return now;
    }
};

// The part of a matcher that never changes, and that its clones share.
struct Grammar {
    Grammar(const Vocabulary & vocabulary, const int32_t * words, size_t size)
        : vocabulary(vocabulary), program(size / 4), named(vocabulary.size) {
        std::memcpy(program.data(), words, program.size() * sizeof(gbnf::State));
        for (const gbnf::State & state : program) {
            if (state.op == Op::Token) {
                boundaries.insert(boundaries.end(), {state.first, state.last + 1});
            }
            if (state.op != Op::Named) continue;
            vocabulary.check(state.last);
            std::fill(named.begin() + state.first, named.begin() + state.last + 1, true);
        }
        std::sort(boundaries.begin(), boundaries.end());
        boundaries.erase(std::unique(boundaries.begin(), boundaries.end()), boundaries.end());
    }

    const Vocabulary & vocabulary;
    gbnf::Program program;
    // For each token, whether a reference names it. Such a token is never read as text.
    std::vector<bool> named;
    // The ids at which some reference's range begins or ends, sorted. All tokens between two
    // neighbouring boundaries match the same references, so one look-up serves them all.
    std::vector<llama_token> boundaries;
};

struct Matcher : Constraint {
    explicit Matcher(std::shared_ptr<const Grammar> shared)
        : grammar(std::move(shared)), position(grammar->program) {}

    void mask(llama_token_data * candidates, size_t count) override;
    void accept(llama_token token) override;
    void reset() override { *this = Matcher(grammar); }
    std::unique_ptr<Constraint> clone() const override { return std::make_unique<Matcher>(*this); }

    std::shared_ptr<const Grammar> grammar;
    gbnf::Position position;
    Utf8 utf8;
};

// Works out whether a matcher allows a token next, and where that token would leave it.
class NextToken {
public:
    explicit NextToken(Matcher & matcher)
        : matcher(matcher),
          grammar(*matcher.grammar),
          vocabulary(grammar.vocabulary),
          lookahead(grammar.program, matcher.position),
          rows_by_range(grammar.boundaries.size() + 1) {}

    bool allows(llama_token token) {
        vocabulary.check(token);
        if (vocabulary.ends_generation(token)) return as_ending(token) != Lookahead::dead;
        return as_text(token) != Lookahead::dead || as_reference(token) != Lookahead::dead;
    }

    void take(llama_token token) {
        if (!allows(token)) {
            throw PythonError("ValueError", "the grammar does not allow token ", token,
                              " here; allowed() tells which tokens it does");
        }
        if (vocabulary.ends_generation(token)) return lookahead.move_to(as_ending(token));
        lookahead.move_to(lookahead.either(as_text(token), as_reference(token)));
        matcher.utf8 = *matcher.utf8.after(vocabulary.text(token));
    }

private:
    Row as_text(llama_token token) {
        const std::string_view text = vocabulary.text(token);
        if (text.empty() || grammar.named[token]) return Lookahead::dead;
        if (matcher.utf8.missing && !matcher.utf8.after(text)) return Lookahead::dead;
        return lookahead.after_text(Lookahead::start, text);
    }

    Row as_reference(llama_token token) {
        if (grammar.boundaries.empty()) return Lookahead::dead;
        const auto range =
            std::upper_bound(grammar.boundaries.begin(), grammar.boundaries.end(), token);
        std::optional<Row> & row = rows_by_range[range - grammar.boundaries.begin()];
        if (!row) row = lookahead.after_token(Lookahead::start, token);
        if (*row == Lookahead::dead) return Lookahead::dead;

        const std::optional<Utf8> utf8 = matcher.utf8.after(vocabulary.text(token));
        if (!utf8) return Lookahead::dead;
        // Only further references can finish a character that this one leaves open.
        Row later = *row;
        for (int byte = 0; byte < utf8->missing; byte++) later = lookahead.after_any_token(later);
        return later == Lookahead::dead ? later : *row;
    }

    // A grammar may also spell out its ending, as in `root ::= "yes" <|im_end|>`.
    Row as_ending(llama_token token) {
        if (matcher.utf8.missing) return Lookahead::dead;
        if (lookahead.is_complete(Lookahead::start)) return Lookahead::start;
        const Row row = grammar.named[token] ? as_reference(token) : Lookahead::dead;
        return lookahead.is_complete(row) ? row : Lookahead::dead;
    }

    Matcher & matcher;
    const Grammar & grammar;
    const Vocabulary & vocabulary;
    Lookahead lookahead;
    std::vector<std::optional<Row>> rows_by_range;
};

void Matcher::mask(llama_token_data * candidates, size_t count) {
    NextToken next(*this);
    std::vector<uint8_t> allowed(count);
    for (size_t i = 0; i < allowed.size(); i++) allowed[i] = next.allows(candidates[i].id);

    const bool whole_vocabulary = allowed.size() == size_t(grammar->vocabulary.size);
    if (whole_vocabulary && std::find(allowed.begin(), allowed.end(), true) == allowed.end()) {
        throw PythonError("GrammarError", "no token can continue this text: the grammar asks for a "
                          "character that the model cannot write, or for more after an "
                          "end-of-generation token. Take that out of the grammar");
    }
    for (size_t i = 0; i < allowed.size(); i++) {
        if (!allowed[i]) candidates[i].logit = -INFINITY;
    }
}

void Matcher::accept(llama_token token) { NextToken(*this).take(token); }

}  // namespace

std::unique_ptr<Constraint> gbnf_constraint(const Vocabulary & vocabulary, const int32_t * program,
                                            size_t size) {
    return std::make_unique<Matcher>(std::make_shared<const Grammar>(vocabulary, program, size));
}

}  // namespace pyllama
