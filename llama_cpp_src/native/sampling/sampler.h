// A llama.cpp sampler chain in a fixed, safe order, fed only the candidates that can matter.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "guard/raw_calls.h"
#include "model/vocabulary.h"
#include "pyllama.h"
#include "sampling/forced.h"

namespace pyllama {

class Sampler final : public pyllama_sampler, Lender {
public:
    Sampler(const Model & model, const pyllama_sampling & sampling);
    Sampler(const Sampler & other);

    llama_token sample(const float * logits);  // and accepts it
    void accept(llama_token token);
    void forbid(float * logits);  // sets what the grammar forbids to -infinity
    void reset();
    std::vector<llama_token> draft(size_t room);  // what the constraint makes near certain
    void report(const float * logits, llama_token token);  // adds to `reports`, if asked for
    void clear_reports();

    // sampler_loans.cpp
    void lend() { watch(raw); }
    size_t accepted(llama_token * tokens) const;
    void require_history() const;

    size_t draft_room = 0;       // what the caller last had for a draft
    std::exception_ptr failure;  // in the last step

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
    int grammar = -1;            // indices into the chain
    std::vector<int> penalties;  // the stages that look back over `history`, prompt included
    std::vector<llama_token> history;  // the prompt's end, then what was accepted
    size_t prompt_length;
    size_t penalized_from = 0;  // in `history`
    bool history_known = true;
    bool was_constrained = false;  // before the raw call in progress
    size_t contenders = 0;  // how many of the best logits decide the outcome; 0 if all do
    std::vector<llama_token> favoured;  // those that a bias may lift among them
    bool endings_biased = false;        // as by `ignore_eos`
    ForcedTokens forced;
    const int32_t alternatives;  // how many of the likeliest tokens a report has; -1 for no report
    std::vector<llama_logit_bias> reported;
};

inline Sampler & sampler_of(pyllama_sampler * head) { return *static_cast<Sampler *>(head); }

}  // namespace pyllama
