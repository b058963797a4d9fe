// A llama.cpp sampler that keeps generated text inside a GBNF grammar.
#pragma once

#include "vocabulary.h"

namespace pyllama {

// `program` comes from `pyllama.core.gbnf.compile_grammar`, and is copied. The vocabulary must
// outlive the sampler and its clones.
//
// `apply` sets the logits of forbidden candidates to -INFINITY. `accept` of a forbidden token
// throws a ValueError, and either throws a GrammarError past the recognizer's limits. A call that
// throws changes nothing.
llama_sampler * grammar_sampler(const Vocabulary & vocabulary, const int32_t * program,
                                size_t size);

}  // namespace pyllama
