// A llama.cpp sampler chain whose stages are in a fixed, safe order: the constraint, the biases,
// the penalties, and then the stages that select a token.
//
// Running the chain over a whole vocabulary is slow, so where it can, the sampler hands it a
// *shortlist* that must give the same token. Say that top_k is 40, one token has a negative bias,
// and the repeat penalty looks at the last 64 tokens. Those can push at most 65 tokens out of the
// best 40, so the 105 highest logits hold all that top-k could keep. A token with a positive bias
// is added to the list wherever it ranks.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "guard/raw_calls.h"
#include "model/vocabulary.h"
#include "pyllama.h"
#include "speculation/drafter.h"
#include "speculation/forced.h"

namespace pyllama {

class Sampler final : public pyllama_sampler, Lender {
public:
    Sampler(const Model & model, const pyllama_sampling & sampling);
    Sampler(const Sampler & other);

    llama_token sample(const float * logits);  // also accepts the token
    void accept(llama_token token);
    void forbid(float * logits);  // sets what the grammar forbids to -infinity
    void reset();
    // The tokens that the constraint makes near certain.
    std::vector<pyllama_guess> forced_guesses();
    // The draft that is worth sending, from the sources that `drafts` allows. It may be empty.
    std::vector<llama_token> draft(const DraftRequest & request);
    void offer(const pyllama_guess * guesses, size_t count);
    // If `logprobs` was asked for, adds the token and its likeliest alternatives to `reports`.
    void report(const float * logits, llama_token token);
    void clear_reports();

    // loans.cpp
    void lend() { watch(raw); }
    size_t accepted(llama_token * tokens) const;
    void require_history() const;

    Drafter drafter;
    std::exception_ptr failure;  // what went wrong in the last step, if anything

private:
    using Candidates = std::vector<llama_token_data>;

    void before(const RawCall &) override;
    void after(const RawCall &) override;

    int add(llama_sampler * stage);
    void add_selection(const pyllama_sampling & sampling);
    void refill_penalties();
    void apply_grammar(Candidates & candidates);
    bool forbidden_as_endings(const float * logits, Candidates & candidates);
    bool shortlist(const float * logits, Candidates & candidates);
    llama_sampler * stage(int index) const { return llama_sampler_chain_get(raw, index); }

    const Vocabulary & vocabulary;
    const std::unique_ptr<llama_sampler, void (*)(llama_sampler *)> chain;
    // Indices into the chain: the constraint, or -1, and the stages that look back over `history`.
    int grammar_stage = -1;
    std::vector<int> history_stages;
    std::vector<llama_token> history;  // the end of the prompt, and then the accepted tokens
    size_t prompt_length;
    size_t penalized_from = 0;  // the index in `history` from which those stages have seen it
    bool history_known = true;  // false once a raw call has changed a single stage
    bool was_constrained = false;  // whether the constraint was active before the current raw call
    size_t shortlist_size = 0;  // how many of the best logits decide the outcome; 0 if all do
    std::vector<llama_token> boosted;  // the tokens with a positive bias
    bool endings_biased = false;  // whether a token that ends generation has a bias
    ForcedTokens forced;
    // How many of the likeliest tokens a report has, or -1 if there are no reports.
    const int32_t alternatives;
    std::vector<llama_logit_bias> reported;
};

inline Sampler & sampler_of(pyllama_sampler * visible) { return *static_cast<Sampler *>(visible); }

}  // namespace pyllama
