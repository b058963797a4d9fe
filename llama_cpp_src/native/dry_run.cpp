// What a model and a context would allocate, by llama.cpp's own count.
#include <dlfcn.h>

#include <map>
#include <memory>

#include "pyllama.h"

namespace {

struct Bytes {
    size_t model, context, compute;
};

// llama_get_memory_breakdown is exported, but as C++, and its header is not installed.
using Breakdown = std::map<ggml_backend_buffer_type_t, Bytes> (*)(const llama_context *);
const auto breakdown = reinterpret_cast<Breakdown>(
    dlsym(RTLD_DEFAULT, "_Z26llama_get_memory_breakdownPK13llama_context"));

}  // namespace

size_t pyllama_dry_run(const char * path, llama_model_params model_params,
                       llama_context_params params, pyllama_buffers * rows, size_t capacity) try {
    if (!breakdown) return 0;
    model_params.no_alloc = true;
    const std::unique_ptr<llama_model, void (*)(llama_model *)> model(
        llama_model_load_from_file(path, model_params), llama_model_free);
    const std::unique_ptr<llama_context, void (*)(llama_context *)> context(
        model ? llama_init_from_model(model.get(), params) : nullptr, llama_free);
    if (!context) return 0;
    size_t count = 0;
    for (const auto & [type, bytes] : breakdown(context.get())) {
        // A GPU's pinned buffers name it as their device, but lie in the host's memory.
        const bool plain_host = ggml_backend_buft_is_host(type);
        ggml_backend_dev_t device = plain_host ? nullptr : ggml_backend_buft_get_device(type);
        if (count == capacity) break;
        rows[count++] = {device, plain_host, bytes.model, bytes.context, bytes.compute};
    }
    return count;
} catch (const std::exception &) {
    return 0;  // if the file or the settings are at fault, the real attempt says so
}
