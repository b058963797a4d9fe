// What keeps generated text inside a language. GBNF and llguidance stand behind it.
#pragma once

#include <memory>
#include <vector>

#include "llama.h"
#include "model/vocabulary.h"

namespace pyllama {

// For one thread at a time. The vocabulary must outlive a constraint and its clones.
//
// Past its limits, a constraint throws a GrammarError. `forced.h` derives the tokens that one
// forces from these four calls.
class Constraint {
public:
    virtual ~Constraint() = default;

    // Sets the logits of the forbidden candidates to -INFINITY.
    virtual void mask(llama_token_data * candidates, size_t count) = 0;
    // A forbidden token is a ValueError, and changes nothing.
    virtual void accept(llama_token token) = 0;
    virtual void reset() = 0;
    virtual std::unique_ptr<Constraint> clone() const = 0;

    virtual bool idle() const { return false; }  // it waits for its trigger, and allows all
    // Whether to end the text here if the model chooses a token that is forbidden.
    virtual bool ends_otherwise() { return false; }
};

// A GBNF grammar (gbnf.cpp). `program` comes from `pyllama.constraints.gbnf.compile_grammar`, and
// is copied. A call on this constraint that throws changes nothing.
std::unique_ptr<Constraint> gbnf_constraint(const Vocabulary & vocabulary, const int32_t * program,
                                            size_t size);

// A grammar in llguidance's Lark notation (lark.cpp). `library` is the file of llguidance's Python
// extension, and `subject` is what error messages call the grammar. The first call for a vocabulary
// is slow, because it indexes the tokens. Once this constraint has thrown a GrammarError, it keeps
// throwing it until it is reset.
std::unique_ptr<Constraint> lark_constraint(const Vocabulary & vocabulary, const char * library,
                                            const char * lark, const char * subject);

// Idle until the tokens of `trigger` have come in a row. `inner` governs all that follows them.
std::unique_ptr<Constraint> triggered(std::unique_ptr<Constraint> inner,
                                      std::vector<llama_token> trigger);

// A constraint as a stage of a llama.cpp sampler chain, and back.
llama_sampler * constraint_stage(std::unique_ptr<Constraint> constraint);
Constraint & constraint_of(const llama_sampler * stage);

}  // namespace pyllama
