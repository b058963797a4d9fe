// Guesses the tokens that a constraint forces, or makes near certain. They are decoded in one batch
// as a draft, which is quicker than one by one. A wrong guess costs time, and changes no output.
//
// Say that the grammar is `root ::= "The capital of France is " [A-Z] [a-z]+`. Only "T" is allowed
// at first, then only "h", and so on, until the constraint offers a choice after "is ". That forced
// text is tokenized as the model would write it: "The", " capital", " of", " France", " is", " ".
// The last token is dropped, since the model is likely to join it with what follows, as in
// " Paris". The other five are the guesses.
#pragma once

#include "constraints/constraint.h"
#include "model/model.h"
#include "speculation/json_layout.h"

namespace pyllama {

class ForcedTokens {
public:
    explicit ForcedTokens(const Model & model) : model(model) {}

    std::vector<pyllama_guess> guesses(Constraint & constraint);  // it stays where it is
    void accept(llama_token token);  // for each token that the constraint has accepted
    void reset();

private:
    struct Text {
        std::string bytes;
        bool may_merge;  // whether its last token may be joined with the text that follows
    };

    std::optional<char> next_byte(Constraint & constraint, const JsonLayout & layout);
    Text forced_text(Constraint & constraint);
    std::vector<llama_token> tokens_of(const std::string & text) const;

    const Model & model;
    // The tokens of a single byte, and those that end generation. Masking them shows which bytes
    // the constraint allows next.
    std::vector<llama_token_data> probes;
    std::vector<llama_token> token_of_byte;
    JsonLayout layout;
    // The tokens that are expected next. It has no value until they have been worked out.
    std::optional<std::vector<llama_token>> expected;
};

}  // namespace pyllama
