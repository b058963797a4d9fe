// Texts to vectors.
#include "guard/guard.h"

#include <algorithm>
#include <cmath>

#include "context/context.h"

namespace pyllama {
namespace {

// Attention over texts packed together costs the square of their total length.
constexpr size_t EMBEDDING_PACK = 512;

}  // namespace

void Context::embed(const llama_token * tokens, const int32_t * lengths, size_t n_texts,
                    float * rows, size_t width, const int32_t * abort) {
    for (size_t text = 0, at = 0; text < n_texts; text++) {
        for (int32_t pos = 0; pos < lengths[text]; pos++) model.vocabulary.check(tokens[at++]);
    }
    const bool pooled = llama_pooling_type(raw) != LLAMA_POOLING_TYPE_NONE;
    const size_t pack_size = std::min<size_t>({EMBEDDING_PACK, n_ubatch, llama_n_ctx(raw)});
    // Pooling is right only for a text that lies whole in one micro-batch, and a recurrent model
    // cuts micro-batches by its own rule.
    const int32_t max_texts = recurrent || has_encoder ? 1 : sequences.size();
    abort_flag = abort;
    for (size_t text = 0; text < n_texts;) {
        std::vector<Entry> pack;
        int32_t seq = 0;
        do {
            for (int32_t pos = 0; pos < lengths[text]; pos++) {
                pack.push_back({*tokens++, pos, seq, true});
            }
        } while (++text, ++seq < max_texts && text < n_texts &&
                             pack.size() + lengths[text] <= pack_size);
        drop_caches();
        const size_t part = embeds_in_parts ? std::min(n_ubatch, n_batch) : pack.size();
        for (size_t start = 0; start < pack.size(); start += part) {
            compute(&pack[start], std::min(part, pack.size() - start), has_encoder, true);
        }
        for (size_t i = 0; i < (pooled ? size_t(seq) : pack.size()); i++) {
            const float * row =
                pooled ? llama_get_embeddings_seq(raw, i) : llama_get_embeddings_ith(raw, i);
            if (!row) throw PythonError("NativeError", "this model gives no embeddings");
            holds_nan |= std::isnan(row[0]);
            rows = std::copy(row, row + width, rows);
        }
    }
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_embed(pyllama_context * context, const llama_token * tokens, const int32_t * lengths,
                   size_t n_texts, float * rows, size_t width, const int32_t * abort) {
    context_of(context).embed(tokens, lengths, n_texts, rows, width, abort);
}
