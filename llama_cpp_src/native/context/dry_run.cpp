// Finds how much memory a model and a context would take, without allocating it.
//
// With `no_alloc`, llama.cpp reads the file's header, plans the cache and the graphs, and sizes
// each buffer, but allocates none. Its own breakdown then gives one row for each type of buffer. On
// a CPU, for example, the row for plain host memory has the bytes of the weights, of the cache and
// of the compute buffer. With layers on a GPU there is another row, which names that device.
#include <dlfcn.h>

#include <map>
#include <memory>

#include "pyllama.h"

namespace {

struct Bytes {
    size_t model, context, compute;
};

// llama_get_memory_breakdown is exported, but with C++ linkage, and its header is not installed. So
// it is found by its mangled name, and `Bytes` mirrors the struct that it returns.
using Breakdown = std::map<ggml_backend_buffer_type_t, Bytes>;
const auto breakdown = reinterpret_cast<Breakdown (*)(const llama_context *)>(
    dlsym(RTLD_DEFAULT, "_Z26llama_get_memory_breakdownPK13llama_context"));

// How many times the dry run has counted this type's compute buffer. The CPU and each accelerator,
// such as BLAS, share one buffer, and it is counted once for each of them. But if a GPU offers
// pinned memory, the CPU uses that instead.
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
    // If the file or the settings are at fault, the real attempt will report that.
    return 0;
}
