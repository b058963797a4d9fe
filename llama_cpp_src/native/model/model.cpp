// Loading and freeing models and adapters, and quantising their files.
#include "guard/guard.h"

#include "gguf.h"
#include "guard/python_error.h"
#include "model/model.h"
#include "platform/blas.h"
#include "platform/huge_pages.h"
#include "platform/locks.h"

namespace pyllama {
namespace {

// llama.cpp reports progress once per tensor, and each report to Python waits for the GIL. So
// Python hears of it only in steps of this size.
constexpr float PROGRESS_STEP = 0.01f;

struct Progress {
    PyObject * callback;
    float next = 0;
};

bool report(float done, void * data) {
    Progress & progress = *static_cast<Progress *>(data);
    Call * call = Call::current();
    if (!call) return true;
    if (call->interrupted()) return false;
    if (!progress.callback || (done < progress.next && done < 1)) return true;
    progress.next = done + PROGRESS_STEP;
    return call->call_python(progress.callback, "d", double(done));
}

// llama.cpp may fail to load by returning null, by throwing or by asserting. Each of the three
// becomes a ModelLoadError.
template <class Load> auto load_or_refuse(const char * path, Load load) {
    std::string cause;
    try {
        if (auto * loaded = load()) return loaded;
    } catch (const std::exception & error) {
        cause = std::string(": ") + error.what();
    }
    throw PythonError("ModelLoadError", "cannot load ", path, cause,
                      Call::current()->logged_errors());
}

}  // namespace

Model::Model(std::unique_ptr<llama_model, void (*)(llama_model *)> loaded, bool gpu)
    : weights(std::move(loaded)),
      vocabulary(llama_model_get_vocab(weights.get())),
      cut_points(vocabulary.vocab, vocabulary.size),
      trained_length(llama_model_n_ctx_train(weights.get())) {
    raw = weights.get();
    vocab = vocabulary.vocab;
    n_vocab = vocabulary.size;
    on_gpu = gpu;
    projector = nullptr;
    piece_bytes = vocabulary.bytes.data();
    piece_offsets = vocabulary.offsets.data();
}

std::string Model::metadata(const char * key) const {
    char value[64] = "";
    llama_model_meta_val_str(raw, key, value, sizeof value);
    return value;
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_start_backends(void) {
    static std::once_flag started;
    const blas::Use use = blas::wanted();
    std::call_once(started, [use] {
        llama_backend_init();
        blas::adopt(use);
        huge_pages::install();
    });
}

pyllama_model * pyllama_model_load(const char * path, llama_model_params params,
                                   uintptr_t callback) {
    pyllama_start_backends();
    Progress progress{reinterpret_cast<PyObject *>(callback)};
    params.progress_callback = report;
    params.progress_callback_user_data = &progress;
    std::string overrides;
    // The destructor cannot use `Call::current()`. At exit, CPython may end this thread inside the
    // progress callback by unwinding its stack, and there is no current call while Python runs.
    struct StopListening {
        Call & call;
        ~StopListening() { call.override_log = nullptr; }
    } stop_listening{*Call::current()};
    Call::current()->override_log = &overrides;
    Model * model = load_or_refuse(path, [&]() -> Model * {
        const huge_pages::Wanted huge;
        llama_model * weights = llama_model_load_from_file(path, params);
        if (!weights) return nullptr;
        // With no layer offloaded, llama.cpp still sends large batches to a GPU that it finds.
        return new Model({weights, llama_model_free}, llama_supports_gpu_offload() &&
                             (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
                              ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU)));
    });
    model->override_log = (model->override_lines = overrides).c_str();
    Call::current()->undo = [model] { delete model; };
    return model;
}

void pyllama_projector_load(pyllama_model * visible, const char * path, int32_t n_threads,
                            bool use_gpu, int32_t max_image_tokens) {
    Model & model = *static_cast<Model *>(visible);
    // A projector is loaded again to change its limit, and a GPU may have no room for two.
    model.projector = nullptr;
    model.own_projector.reset();
    model.projector = load_or_refuse(path, [&] {
        model.own_projector =
            std::make_unique<Projector>(model.raw, path, n_threads, use_gpu, max_image_tokens);
        return model.own_projector->raw;
    });
}

bool pyllama_file_has_tensor(const char * path, const char * name) {
    const std::unique_ptr<gguf_context, void (*)(gguf_context *)> file(
        gguf_init_from_file(path, {/*no_alloc=*/true, /*ctx=*/nullptr}), gguf_free);
    return file && gguf_find_tensor(file.get(), name) >= 0;
}

void pyllama_model_free(pyllama_model * model) {
    Call::current()->defers_logs = true;
    delete static_cast<Model *>(model);
}

llama_adapter_lora * pyllama_adapter_load(pyllama_model * model, const char * path) {
    std::lock_guard hold(adapter_list_lock());
    return load_or_refuse(path, [&] { return llama_adapter_lora_init(model->raw, path); });
}

void pyllama_adapter_free(llama_adapter_lora * adapter) {
    Call::current()->defers_logs = true;
    std::lock_guard hold(adapter_list_lock());
    llama_adapter_lora_free(adapter);
}

void pyllama_quantize(const char * source, const char * target,
                      const llama_model_quantize_params * params) {
    Call & call = *Call::current();
    call.stops_at_log = true;
    if (llama_model_quantize(source, target, params) != 0) {
        throw PythonError("ModelLoadError", "cannot quantize ", source, call.logged_errors());
    }
}
