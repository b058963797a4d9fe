// The tokens that a constraint forces, or makes near certain, as a draft.
#pragma once

#include "constraints/constraint.h"
#include "model/model.h"
#include "sampling/json_layout.h"

namespace pyllama {

class ForcedTokens {
public:
    explicit ForcedTokens(const Model & model) : model(model) {}

    // Up to `room` tokens, or none if they are too few to pay. It leaves the constraint as it is.
    std::vector<llama_token> draft(Constraint & constraint, size_t room);
    void accept(llama_token token);  // one that the constraint has taken
    void reset();

private:
    struct Text {
        std::string bytes;
        bool may_merge;  // its last token, with what follows
    };

    std::optional<char> next_byte(Constraint & constraint, const JsonLayout & layout);
    Text forced_text(Constraint & constraint);
    std::vector<llama_token> tokens_of(const std::string & text) const;

    const Model & model;
    std::vector<llama_token_data> probes;  // a token for each byte, and the endings
    std::vector<llama_token> token_of_byte;
    JsonLayout layout;
    std::optional<std::vector<llama_token>> expected;  // from here on, once worked out
    double right = 0, wrong = 0;                       // the recent fate of expected tokens
};

}  // namespace pyllama
