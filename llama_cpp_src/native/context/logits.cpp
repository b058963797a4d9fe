#include "guard/guard.h"

#include "context/logits.h"

#include <algorithm>
#include <cmath>

namespace pyllama {

void Logits::keep(Batch decoded) {
    batch = std::move(decoded);
    edited.clear();
    why_none = nullptr;
}

void Logits::forget(const char * reason) {
    why_none = reason;
    batch.saved = {};
}

const float * Logits::row(int64_t index) {
    if (why_none) throw PythonError("IndexError", "there are no logits: ", why_none);
    const auto & [entries, replayed, last_call, saved] = batch;
    const int64_t size = entries.size() - replayed;
    if (index < -size || index >= size) {
        throw PythonError("IndexError", "index ", index, " is outside the last batch, which had ",
                          size, " tokens");
    }
    const size_t at = replayed + (index < 0 ? index + size : index);
    if (!entries[at].output) {
        throw PythonError("IndexError", "token ", index, " of the last batch has no logits; ask "
                          "for them with batch.add(..., logits=\"last\") or \"all\"");
    }
    if (edited.count(entries[at].seq)) {
        throw PythonError("IndexError", "there are no logits: sequence ", entries[at].seq,
                          " was edited after the last decode; decode again");
    }
    if (entries[at].index >= cache.sequences[entries[at].seq].length()) {
        throw PythonError("IndexError", "token ", index, " of the last batch was a wrong guess in "
                          "a draft, and has been removed");
    }
    const float * found;
    if (at < last_call) {
        const size_t before = std::count_if(entries.begin(), entries.begin() + at,
                                            [](const Entry & entry) { return entry.output; });
        found = &saved[before * n_vocab];
    } else if (!(found = llama_get_logits_ith(cache.context, at - last_call))) {
        throw PythonError("NativeError", "llama.cpp has no logits",
                          Call::current()->logged_errors());
    }
    cache.holds_nan |= std::isnan(found[0]);
    return found;
}

}  // namespace pyllama
