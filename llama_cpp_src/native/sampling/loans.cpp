// Keeps a sampler's records true while its raw pointer is on loan (guard/raw_calls.h).
#include "guard/guard.h"

#include <algorithm>

#include "guard/python_error.h"
#include "sampling/sampler.h"

namespace pyllama {

void Sampler::before(const RawCall &) {
    was_constrained = grammar_stage >= 0 && !constraint_of(stage(grammar_stage)).idle();
}

void Sampler::after(const RawCall & call) {
    const Change change = call.what.change;
    if (change == Change::GET_STAGE) return watch(call.result.pointer);
    if (change == Change::OVERWRITE || call.arguments[0].pointer != raw) {
        // The chain was overwritten, or the call went to just one of its stages.
        history_known = false;
    } else if (change == Change::ACCEPT || change == Change::SAMPLE) {
        const llama_token token =
            (change == Change::ACCEPT ? call.arguments[1] : call.result).number;
        history.push_back(token);
        if (was_constrained) forced.accept(token);
    } else if (change == Change::RESET) {
        forced.reset();
        history.resize(prompt_length);
        // Unlike Sampler::reset, a raw reset has the penalties forget the prompt too.
        penalized_from = prompt_length;
        history_known = true;
    } else {  // a stage was added or removed
        shortlist_size = 0;  // the changed chain may need any token
        if (change == Change::ADD_STAGE || !call.result.pointer) return;
        unwatch(call.result.pointer);
        const int removed = call.arguments[1].number;
        const auto kept = std::remove(history_stages.begin(), history_stages.end(), removed);
        history_stages.erase(kept, history_stages.end());
        for (int & index : history_stages) index -= index > removed;
        grammar_stage = grammar_stage == removed ? -1 : grammar_stage - (grammar_stage > removed);
    }
}

void Sampler::require_history() const {
    if (history_known) return;
    throw PythonError("StateError", "the tokens that this sampler has seen are not known, because "
                      "a raw call changed one of its stages; call reset()");
}

size_t Sampler::accepted(llama_token * tokens) const {
    require_history();
    if (tokens) std::copy(history.begin() + prompt_length, history.end(), tokens);
    return history.size() - prompt_length;
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_sampler_lend(pyllama_sampler * sampler) { sampler_of(sampler).lend(); }

size_t pyllama_query_accepted(pyllama_sampler * sampler, llama_token * tokens) {
    return sampler_of(sampler).accepted(tokens);
}
