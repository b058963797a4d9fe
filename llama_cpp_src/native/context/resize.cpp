// Giving a context a cache of another size.
//
// llama.cpp fixes the size when it makes a context. So the cells in use are copied to the host, the
// llama_context is replaced, and the cells are loaded into the new one. The copy is of the whole
// memory and not of each sequence, so cells that were shared stay shared, and the record in Cache
// stays true as it is.
//
// The old llama_context is freed first, or else no cache could take much over half of a GPU. If the
// new one then cannot be made, one of the old size takes its place. If even that fails, because
// another program has taken the memory, there is none until the next resize: the sequences keep
// their tokens, and nothing can be decoded.
#include "guard/guard.h"

#include <utility>

#include "context/context.h"

namespace pyllama {

void Context::resize(uint32_t n_ctx, bool keep_cache, size_t compute_bytes) {
    const size_t size = raw && keep_cache ? llama_state_get_size(raw) : 0;
    const std::unique_ptr<uint8_t[]> state(new uint8_t[size]);
    const bool saved = size > 0 && llama_state_get_data(raw, state.get(), size) == size;
    const auto reopen = [&] {
        open();
        if (saved && llama_state_set_data(raw, state.get(), size) == size) {
            cache.unshare_windows();
        } else {
            cache.clear();
        }
    };

    const uint32_t before = std::exchange(params.n_ctx, n_ctx);
    close();
    try {
        reopen();
    } catch (const std::exception &) {
        params.n_ctx = before;
        try {
            close();
            reopen();
        } catch (const std::exception &) {
            close();
            cache.clear();
        }
        throw;
    }
    reserved.renew(compute_bytes);
}

void Context::open() {
    owned.reset(create(model, params));
    follow_context();
    threads.follow_context();
    will_replan = false;
    if (!adapters.loras.empty() || !adapters.directions.empty()) apply_adapters(false);
}

void Context::close() {
    logits.forget("the cache was resized after the last decode; decode again");
    native_batch.reset();
    owned.reset();
    cache.follow(raw = nullptr);
    n_cells = 0;
}

void Context::require_open() const {
    if (raw) return;
    throw PythonError("NativeError", "the cache lost its memory while it grew; free some memory, "
                      "and try again");
}

}  // namespace pyllama

void pyllama_context_resize(pyllama_context * context, uint32_t n_ctx, bool keep_cache,
                            size_t compute_bytes) {
    pyllama::context_of(context).resize(n_ctx, keep_cache, compute_bytes);
}
