// A llama.cpp sampler chain in a fixed, safe order, fed only the candidates that can matter.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "pyllama.h"
#include "vocabulary.h"

namespace pyllama {

class Context;

class Sampler : public pyllama_sampler {
public:
    struct Recipe {
        pyllama_sampling sampling;
        std::vector<llama_logit_bias> biases;
        const char ** dry_breakers;
        size_t n_dry_breakers;
        const int32_t * grammar;
        size_t grammar_size;
    };

    Sampler(const Vocabulary & vocabulary, Recipe recipe, std::vector<llama_token> prompt);
    Sampler(const Sampler & other);

    llama_token sample(const float * logits);  // and accepts it
    void accept(llama_token token);
    void forbid(float * logits);  // sets what the grammar forbids to -infinity
    void reset();
    void check(const Context & context) const;

    std::exception_ptr failure;  // in the last step

private:
    using Candidates = std::vector<llama_token_data>;

    int add(llama_sampler * stage);
    void add_selection(const pyllama_sampling & sampling);
    void refill_penalties();
    void apply_grammar(Candidates & candidates);
    bool shortlist(const float * logits, Candidates & candidates);
    llama_sampler * stage(int index) const { return llama_sampler_chain_get(raw, index); }

    const Vocabulary & vocabulary;
    const std::unique_ptr<llama_sampler, void (*)(llama_sampler *)> chain;
    int grammar = -1;            // indices into the chain
    std::vector<int> penalties;  // the stages whose state is a function of `history`
    std::vector<llama_token> history;  // the prompt's end, then what was accepted
    size_t prompt_length;
    size_t contenders = 0;  // how many of the best logits decide the outcome; 0 if all do
    std::vector<llama_token> favoured;  // those that a bias may lift among them
};

inline Sampler & sampler_of(pyllama_sampler * head) { return *static_cast<Sampler *>(head); }

}  // namespace pyllama
