// OpenAI's frequency and presence penalties, as a stage of a sampler chain.
//
// llama.cpp's own stage applies them to the same window as the repeat penalty, which takes in the
// prompt and forgets old tokens. This one counts every token that it has accepted, and is never
// shown the prompt.
#pragma once

#include <vector>

#include "llama.h"

namespace pyllama {

class OutputPenalties {
public:
    OutputPenalties(int32_t n_vocab, float frequency, float presence)
        : frequency(frequency), presence(presence), counts(n_vocab) {}

    void accept(llama_token token);
    void apply(llama_token_data_array & list) const;
    void reset();

    bool has(llama_token token) const { return is_token(token) && counts[token] > 0; }
    const std::vector<llama_token> & tokens() const { return distinct; }
    bool can_raise_a_logit() const { return frequency < 0 || presence < 0; }

private:
    // A raw call can pass any number for a token.
    bool is_token(llama_token token) const { return token >= 0 && size_t(token) < counts.size(); }

    const float frequency, presence;
    std::vector<uint32_t> counts;       // by token
    std::vector<llama_token> distinct;  // the tokens whose count is not zero
};

llama_sampler * output_penalties_stage(int32_t n_vocab, float frequency, float presence);
const OutputPenalties * output_penalties_in(llama_sampler * chain);  // null if it has no such stage

}  // namespace pyllama
