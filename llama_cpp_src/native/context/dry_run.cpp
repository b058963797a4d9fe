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
using Breakdown = std::map<ggml_backend_buffer_type_t, Bytes>;
const auto breakdown = reinterpret_cast<Breakdown (*)(const llama_context *)>(
    dlsym(RTLD_DEFAULT, "_Z26llama_get_memory_breakdownPK13llama_context"));

// An accelerator such as BLAS shares the CPU's compute buffer, and a dry run counts that buffer once
// for each of them. The CPU itself takes a GPU's pinned memory instead, if there is any.
size_t times_counted(ggml_backend_buffer_type_t type, const Breakdown & all) {
    size_t accelerators = 0;
    bool pinned = false;
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        accelerators += ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_ACCEL &&
                        ggml_backend_dev_buffer_type(device) == type;
        pinned |= all.count(ggml_backend_dev_host_buffer_type(device)) > 0;
    }
    return accelerators ? accelerators + !pinned : 1;
}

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
    const Breakdown all = breakdown(context.get());
    for (const auto & [type, bytes] : all) {
        // A GPU's pinned buffers name it as their device, but lie in the host's memory.
        const bool plain_host = ggml_backend_buft_is_host(type);
        ggml_backend_dev_t device = plain_host ? nullptr : ggml_backend_buft_get_device(type);
        if (count == capacity) break;
        rows[count++] = {device, plain_host, bytes.model, bytes.context,
                         bytes.compute / times_counted(type, all)};
    }
    return count;
} catch (const std::exception &) {
    return 0;  // if the file or the settings are at fault, the real attempt says so
}
