// A grammar in llguidance's Lark notation as a constraint.
#pragma once

#include "constraints/constraint.h"
#include "model/vocabulary.h"

namespace pyllama {

// `library` is the file of llguidance's Python extension, and `subject` is what errors call the
// grammar. The first call for a vocabulary indexes it, which is slow. After a GrammarError, the
// constraint throws it again until it is reset.
std::unique_ptr<Constraint> lark_constraint(const Vocabulary & vocabulary, const char * library,
                                            const char * lark, const char * subject);

}  // namespace pyllama
