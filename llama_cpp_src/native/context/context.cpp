// Making and freeing a context.
#include "guard/guard.h"

#include <atomic>

#include "context/context.h"
#include "guard/python_error.h"

namespace pyllama {
namespace {

// Past this a float no longer tells one position from the next.
constexpr int32_t MAX_POSITION = 1 << 24;

std::atomic<PyObject *> breakpoint{nullptr};

// Where `pyllama.testing` can stop a thread inside the graph. One load, unless a test is waiting.
void pass_breakpoint() {
    PyObject * function = breakpoint.load(std::memory_order_acquire);
    if (Call * call = function ? Call::current() : nullptr) call->call_python(function, "");
}

llama_context * create(const Model & model, const llama_context_params & params) {
    std::lock_guard hold(adapter_list_lock());
    if (llama_context * context = llama_init_from_model(model.raw, params)) return context;
    throw PythonError("NativeError", "cannot create a context with these settings",
                  Call::current()->logged_errors());
}

}  // namespace

Context::Context(const Model & model, llama_context_params params,
                 const pyllama_context_options & options)
    : pyllama_context{},
      model(model),
      owned(create(model, params), llama_free),
      native_batch(owned.get()),
      threads(owned.get(), options.adaptive_threads && !model.on_gpu),
      reserved(options.compute_bytes),
      memory(llama_get_memory(owned.get())),
      n_batch(llama_n_batch(owned.get())),
      n_ubatch(llama_n_ubatch(owned.get())),
      window(llama_model_n_swa(model.raw)),
      recurrent(llama_model_is_recurrent(model.raw) || llama_model_is_hybrid(model.raw)),
      unified(params.kv_unified),
      for_embeddings(params.embeddings),
      has_encoder(llama_model_has_encoder(model.raw)),
      serialize(options.serialize && model.on_gpu),
      max_checkpoint_bytes(recurrent || window > 0 ? options.max_checkpoint_bytes : 0),
      sequences(llama_n_seq_max(owned.get())) {
    raw = owned.get();
    n_sequences = sequences.size();
    can_generate = memory && !for_embeddings && !has_encoder;
    small_window = window > 0 && unified && !params.swa_full &&
                   window * sequences.size() + n_ubatch < llama_n_ctx(raw);
    // Reading past the end of a table of positions aborts inside the graph. BERT and StarCoder have
    // one, and report a RoPE type even so.
    const bool rope = llama_model_rope_type(model.raw) != LLAMA_ROPE_TYPE_NONE && !options.position_table;
    const bool position_table = !rope && !recurrent && !has_encoder && model.trained_length > 0;
    // Older versions crash when they shift keys of any other type.
    keys_can_shift = rope && memory && !recurrent && llama_memory_can_shift(memory) &&
                     (params.type_k == GGML_TYPE_F16 || params.type_k == GGML_TYPE_F32);
    max_position = position_table ? model.trained_length : MAX_POSITION;
    max_length = std::min<int64_t>(max_position, llama_n_ctx_seq(raw));
    if (options.longest > 0) max_length = std::min(max_length, options.longest);
    embeds_in_parts = options.pools_last_token;
    if (for_embeddings && !embeds_in_parts) max_length = std::min<int64_t>(max_length, n_ubatch);
    const auto between_operations = [](void * self) {
        Context & context = *static_cast<Context *>(self);
        if (context.planning_thread == std::this_thread::get_id() && context.planning) {
            context.planning.unlock();
        }
        pass_breakpoint();
        return should_abort(self);
    };
    llama_set_abort_callback(raw, between_operations, this);
}

}  // namespace pyllama

using namespace pyllama;

pyllama_context * pyllama_context_new(pyllama_model * model, llama_context_params params,
                                      pyllama_context_options options) {
    Context * context = new Context(model_of(model), params, options);
    Call::current()->undo = [context] { delete context; };
    return context;
}

void pyllama_context_free(pyllama_context * context) {
    Call::current()->quiet = true;
    delete &context_of(context);
}

size_t pyllama_query_reserved_memory(void) { return ReservedMemory::total; }

void pyllama_set_breakpoint(uintptr_t function) { breakpoint = (PyObject *) function; }
