#include "model/vocabulary.h"

#include "guard/python_error.h"

namespace pyllama {

Vocabulary::Vocabulary(const llama_vocab * vocab)
    : vocab(vocab),
      size(llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_NONE ? 0 : llama_vocab_n_tokens(vocab)),
      offsets{0} {
    for (llama_token token = 0; token < size; token++) {
        const int32_t length = -llama_token_to_piece(vocab, token, nullptr, 0, 0, true);
        bytes.resize(offsets.back() + length);
        llama_token_to_piece(vocab, token, bytes.data() + offsets.back(), length, 0, true);
        offsets.push_back(bytes.size());
        control.push_back(llama_vocab_get_attr(vocab, token) &
                          (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN));
        ending.push_back(llama_vocab_is_eog(vocab, token));
        if (ending.back()) ending_tokens.push_back(token);
    }
}

void Vocabulary::check(int64_t token) const {
    if (token < 0 || token >= size) {
        throw PythonError("ValueError", "token id ", token,
                          " is not in this model's vocabulary (0 to ", size - 1, ")");
    }
}

}  // namespace pyllama
