// What a context would allocate, by llama.cpp's own count.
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

int64_t pyllama_cache_size(const char * path, llama_model_params model_params,
                           llama_context_params params) try {
    if (!breakdown) return -1;
    model_params.no_alloc = true;
    const std::unique_ptr<llama_model, void (*)(llama_model *)> model(
        llama_model_load_from_file(path, model_params), llama_model_free);
    const std::unique_ptr<llama_context, void (*)(llama_context *)> context(
        model ? llama_init_from_model(model.get(), params) : nullptr, llama_free);
    if (!context) return -1;
    int64_t size = 0;
    for (const auto & [type, bytes] : breakdown(context.get())) size += bytes.context;
    return size;
} catch (const std::exception &) {
    return -1;  // if the settings are at fault, making the real context says so
}
