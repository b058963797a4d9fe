// A GBNF grammar as a constraint.
#pragma once

#include "constraints/constraint.h"
#include "model/vocabulary.h"

namespace pyllama {

// `program` comes from `pyllama.constraints.gbnf.compile_grammar`, and is copied. A call on
// the constraint that throws changes nothing.
std::unique_ptr<Constraint> gbnf_constraint(const Vocabulary & vocabulary, const int32_t * program,
                                            size_t size);

}  // namespace pyllama
