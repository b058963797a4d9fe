// Chooses the drafts of one completion, from the guesses of up to three sources.
//
// Each source gives tokens, and for each the chance that it is right if all before it are. The
// `Drafter` corrects those chances by the source's record, and asks the cost model (costs.h) how
// many tokens of which source should save the most time. Every guess is compared with what is
// sampled, whether or not it was sent. So a source earns trust at no cost.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "pyllama.h"
#include "speculation/costs.h"

namespace pyllama {

// The place in a round that a draft is wanted for.
struct DraftRequest {
    const std::vector<llama_token> & text;  // the sequence so far, without `last`
    llama_token last;
    size_t room;     // the most tokens that the draft may have
    size_t streams;  // how many share the batch
    std::function<bool(llama_token)> pauses;  // whether the step must end at this token
};

class Drafter {
public:
    enum Source {
        FORCED,   // by a constraint (forced.h)
        LOOKUP,   // from the text itself (lookup.h)
        OFFERED,  // from Python: a draft model, or a user's function
    };

    explicit Drafter(const Model & model) : costs(model) {}

    // Replaces the source's guesses at the next tokens.
    void set(Source source, std::vector<pyllama_guess> guesses);
    std::vector<llama_token> choose(const DraftRequest & request) const;
    // What each size of draft should save, if these were the source's guesses. See `Costs::gains`.
    std::vector<double> gains(Source source, const pyllama_guess * guesses, size_t count,
                              size_t streams, size_t length) const;
    void accept(llama_token token);  // for each token that is sampled

private:
    struct Record {
        std::vector<pyllama_guess> guesses;  // those that are still to be sampled
        // How many of its guesses were wrong, and how many should have been by their own chances.
        double misses = 0, expected_misses = 0;
    };

    const Costs costs;
    std::array<Record, 3> records;  // by source
};

}  // namespace pyllama
