// Making and freeing a context.
#include "guard.h"

#include "checkpoint.h"
#include "context.h"
#include "refusal.h"

namespace pyllama {
namespace {

// Past this a float no longer tells one position from the next.
constexpr int32_t MAX_POSITION = 1 << 24;

llama_context * create(const Model & model, const llama_context_params & params) {
    std::lock_guard hold(adapter_list_lock());
    if (llama_context * context = llama_init_from_model(model.raw, params)) return context;
    throw Refusal("NativeError", "cannot create a context with these settings",
                  Call::current()->last_words());
}

}  // namespace

Context::Context(const Model & model, llama_context_params params, bool serialize)
    : model(model),
      owned(create(model, params), llama_free),
      native_batch(owned.get()),
      memory(llama_get_memory(owned.get())),
      n_batch(llama_n_batch(owned.get())),
      window(llama_model_n_swa(model.raw)),
      recurrent(llama_model_is_recurrent(model.raw) || llama_model_is_hybrid(model.raw)),
      unified(params.kv_unified),
      for_embeddings(params.embeddings),
      has_encoder(llama_model_has_encoder(model.raw)),
      serialize(serialize && model.on_gpu),
      sequences(llama_n_seq_max(owned.get())) {
    raw = owned.get();
    // Without RoPE, positions index a table, and reading past its end aborts inside the graph.
    // BERT's family, which has no memory, and StarCoder report a RoPE type even so.
    const bool rope = llama_model_rope_type(model.raw) != LLAMA_ROPE_TYPE_NONE && memory &&
                      model.metadata("general.architecture") != "starcoder";
    const bool position_table = !rope && !recurrent && !has_encoder && model.trained_length > 0;
    // Older versions crash when they shift keys of any other type.
    keys_can_shift = rope && !recurrent && llama_memory_can_shift(memory) &&
                     (params.type_k == GGML_TYPE_F16 || params.type_k == GGML_TYPE_F32);
    max_position = position_table ? model.trained_length : MAX_POSITION;
    max_length = std::min<int64_t>(max_position, llama_n_ctx_seq(raw));
    if (for_embeddings) max_length = std::min<int64_t>(max_length, llama_n_ubatch(raw));
    const auto between_operations = [](void * self) {
        checkpoint::pass();
        return should_abort(self);
    };
    llama_set_abort_callback(raw, between_operations, this);
}

}  // namespace pyllama

using namespace pyllama;

pyllama_context * pyllama_context_new(pyllama_model * model, llama_context_params params,
                                      bool serialize) {
    Context * context = new Context(model_of(model), params, serialize);
    Call::current()->undo = [context] { delete context; };
    return context;
}

void pyllama_context_free(pyllama_context * context) {
    Call::current()->quiet = true;
    delete &context_of(context);
}
