// A constraint keeps generated text inside a language, by ruling out the tokens that would leave
// it. Our own matcher handles GBNF, and llguidance handles JSON schemas and tool calls.
#pragma once

#include <memory>
#include <vector>

#include "llama.h"
#include "model/vocabulary.h"

namespace pyllama {

// Only one thread at a time may use a constraint. The vocabulary must outlive it and its clones. It
// throws a GrammarError if matching passes its limits of work or memory.
class Constraint {
public:
    virtual ~Constraint() = default;

    // Sets the logits of the forbidden candidates to -INFINITY.
    virtual void mask(llama_token_data * candidates, size_t count) = 0;
    // Moves past a token. If the token is forbidden, it throws a ValueError and changes nothing.
    virtual void accept(llama_token token) = 0;
    virtual void reset() = 0;
    virtual std::unique_ptr<Constraint> clone() const = 0;

    // Whether it still waits for its trigger, and so allows every token.
    virtual bool idle() const { return false; }
    // Whether the text should end here if the model prefers a forbidden token. Otherwise the model
    // has to take one of the tokens that are allowed.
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

// A constraint that is idle until the tokens of `trigger` have come in a row. `inner` governs all
// that follows them.
std::unique_ptr<Constraint> triggered(std::unique_ptr<Constraint> inner,
                                      std::vector<llama_token> trigger);

// Wraps a constraint as a stage of a llama.cpp sampler chain, and gets it back from that stage.
llama_sampler * constraint_stage(std::unique_ptr<Constraint> constraint);
Constraint & constraint_of(const llama_sampler * stage);

}  // namespace pyllama
