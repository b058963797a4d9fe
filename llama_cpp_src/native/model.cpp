// Loading and freeing models and adapters, and quantising their files.
#include "guard.h"

#include <pthread.h>

#include "model.h"
#include "refusal.h"

namespace pyllama {
namespace {

// A load reports once per tensor, and each report to Python waits for the GIL.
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
    return call->with_python([&] {
        PyObject * result = PyObject_CallFunction(progress.callback, "d", double(done));
        Py_XDECREF(result);
        return result != nullptr;
    });
}

// llama.cpp fails to load by returning null, by throwing or by asserting.
template <class Load> auto load_or_refuse(const char * path, Load load) {
    std::string cause;
    try {
        if (auto * loaded = load()) return loaded;
    } catch (const std::exception & error) {
        cause = std::string(": ") + error.what();
    }
    throw Refusal("ModelLoadError", "cannot load ", path, cause, Call::current()->last_words());
}

}  // namespace

Model::Model(std::unique_ptr<llama_model, void (*)(llama_model *)> loaded, bool gpu)
    : weights(std::move(loaded)),
      vocabulary(llama_model_get_vocab(weights.get())),
      trained_length(llama_model_n_ctx_train(weights.get())) {
    raw = weights.get();
    vocab = vocabulary.vocab;
    n_vocab = vocabulary.size;
    on_gpu = gpu;
    piece_bytes = vocabulary.bytes.data();
    piece_offsets = vocabulary.offsets.data();
}

std::string Model::metadata(const char * key) const {
    char value[64] = "";
    llama_model_meta_val_str(raw, key, value, sizeof value);
    return value;
}

std::mutex & adapter_list_lock() {
    static std::mutex & lock = []() -> std::mutex & {
        // A child must not inherit the lock from a thread that it does not have.
        pthread_atfork([] { adapter_list_lock().lock(); }, [] { adapter_list_lock().unlock(); },
                       [] { adapter_list_lock().unlock(); });
        return *new std::mutex;
    }();
    return lock;
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_start_backends(void) {
    static std::once_flag started;
    std::call_once(started, llama_backend_init);
}

pyllama_model * pyllama_model_load(const char * path, llama_model_params params,
                                   uintptr_t callback) {
    pyllama_start_backends();
    Progress progress{reinterpret_cast<PyObject *>(callback)};
    params.progress_callback = report;
    params.progress_callback_user_data = &progress;
    Model * model = load_or_refuse(path, [&]() -> Model * {
        llama_model * weights = llama_model_load_from_file(path, params);
        if (!weights) return nullptr;
        // With no layer offloaded, llama.cpp still sends large batches to a GPU that it finds.
        return new Model({weights, llama_model_free}, llama_supports_gpu_offload() &&
                             (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
                              ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU)));
    });
    Call::current()->undo = [model] { delete model; };
    return model;
}

void pyllama_model_free(pyllama_model * model) {
    Call::current()->quiet = true;
    delete static_cast<Model *>(model);
}

llama_adapter_lora * pyllama_adapter_load(pyllama_model * model, const char * path) {
    std::lock_guard hold(adapter_list_lock());
    return load_or_refuse(path, [&] { return llama_adapter_lora_init(model->raw, path); });
}

void pyllama_adapter_free(llama_adapter_lora * adapter) {
    Call::current()->quiet = true;
    std::lock_guard hold(adapter_list_lock());
    llama_adapter_lora_free(adapter);
}

void pyllama_quantize(const char * source, const char * target,
                      const llama_model_quantize_params * params) {
    Call & call = *Call::current();
    call.stops_at_log = true;
    if (llama_model_quantize(source, target, params) != 0) {
        throw Refusal("ModelLoadError", "cannot quantize ", source, call.last_words());
    }
}
