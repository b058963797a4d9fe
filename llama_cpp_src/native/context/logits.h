// The logits of a context's last batch.
//
// llama.cpp keeps only those of its last call, and a batch may take several calls. It also goes on
// handing them out after an edit has made them meaningless. This class covers the whole batch, and
// raises an error that says why when there are none.
#pragma once

#include <set>
#include <vector>

#include "context/cache.h"
#include "guard/python_error.h"

namespace pyllama {

class Logits {
public:
    struct Batch {
        std::vector<Entry> entries;
        size_t replayed = 0;       // how many of the first entries are not the caller's
        size_t last_call = 0;      // the index of the first entry of the last call to llama.cpp
        std::vector<float> saved;  // a row for each output of the earlier calls
    };

    Logits(Cache & cache, int32_t n_vocab) : cache(cache), n_vocab(n_vocab) {}

    void keep(Batch decoded);
    void forget(const char * reason);  // `reason` must be a literal
    // The other sequences keep theirs, so that a beam search can copy and remove, and then sample.
    void forget_sequence(int32_t seq) { edited.insert(seq); }
    // The logits of a token of the caller's batch. A negative index counts from its end.
    const float * row(int64_t index);

private:
    Cache & cache;
    const int32_t n_vocab;
    Batch batch;
    std::set<int32_t> edited;  // since the batch was decoded
    const char * why_none = "nothing has been decoded yet";  // null while there are logits
};

inline PythonError damaged_logits() {
    return PythonError("NativeError", "the logits hold NaN or infinity: the model file is "
                       "damaged, or an adapter or a context setting is out of range");
}

}  // namespace pyllama
