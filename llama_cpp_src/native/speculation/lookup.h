// Prompt lookup: finds where the end of a text occurred before, and guesses what followed there.
//
// In 5 6 7 8 1 5 6, the longest end that occurs earlier is 5 6, so the guesses are 7 8 1 and so on.
// The longer a repeat has gone on, the likelier it is to go on. So 7 follows a repeat of two tokens
// and is doubtful, while 8, if it is reached, follows one of three.
//
// There is no index, which a long prompt would need time and memory for. Searching 100,000 tokens
// takes far less time than attending to them.
#pragma once

#include <vector>

#include "pyllama.h"

namespace pyllama {

// Up to `count` guesses at what follows `text` and then `last`.
std::vector<pyllama_guess> look_up(const std::vector<llama_token> & text, llama_token last,
                                   size_t count);

}  // namespace pyllama
