// Making and freeing a context, and the one place where it has llama.cpp compute.
#include "guard/guard.h"

#include "context/context.h"

#include <atomic>

#include "platform/flag.h"
#include "platform/gpu_lock.h"

namespace pyllama {
namespace {

// Past this, a float can no longer tell one position from the next.
constexpr int32_t MAX_POSITION = 1 << 24;
// An abort inside the graph spoils a recurrent model's state, which only a replay can rebuild. A
// batch of up to this many tokens is over sooner than that replay, so it is left to finish.
// That includes every batch with drafts.
constexpr size_t SHORT_BATCH = PYLLAMA_MAX_DRAFT_BATCH;

// A Python function through which `pyllama.testing` stops a thread inside the graph, or null.
std::atomic<PyObject *> breakpoint{nullptr};

PythonError aborted() {
    return PythonError("AbortedError", "aborted; the context is as before the call");
}

}  // namespace

llama_context * Context::create(const Model & model, const llama_context_params & params) {
    std::lock_guard hold(adapter_list_lock());
    if (llama_context * context = llama_init_from_model(model.raw, params)) return context;
    throw PythonError("NativeError", "cannot create a context with these settings",
                      Call::current()->logged_errors());
}

// It is called before any member is made, and so uses none.
llama_context_params Context::with_callback(llama_context_params params, bool watchable) {
    params.cb_eval = watchable ? visit_node : nullptr;
    params.cb_eval_user_data = this;
    return params;
}

Context::Context(const Model & model, llama_context_params params,
                 const pyllama_context_options & options)
    : pyllama_context{},
      owned(create(model, with_callback(params, options.watchable)), llama_free),
      model(model),
      cache(owned.get(), params, options.max_checkpoint_bytes, model.on_gpu),
      logits(cache, model.n_vocab),
      loans(*this, cache, logits, params.embeddings),
      params(params),
      threads(cache.context, options.adaptive_threads && !model.on_gpu),
      reserved(options.compute_bytes),
      n_ubatch(llama_n_ubatch(owned.get())),
      longest(options.longest),
      for_embeddings(params.embeddings),
      has_encoder(llama_model_has_encoder(model.raw)),
      embeds_in_parts(options.pools_last_token),
      takes_gpu_lock(options.serialize && model.on_gpu) {
    n_sequences = cache.sequences.size();
    can_generate = cache.memory && !for_embeddings && !has_encoder;
    // Reading past the end of a table of positions aborts inside the graph. BERT and StarCoder have
    // such a table, and report a RoPE type even so.
    const bool rope =
        llama_model_rope_type(model.raw) != LLAMA_ROPE_TYPE_NONE && !options.position_table;
    const bool position_table =
        !rope && !cache.recurrent && !has_encoder && model.trained_length > 0;
    // Older versions of llama.cpp crash when they shift keys of any type but these two.
    keys_can_shift = rope && cache.memory && !cache.recurrent &&
                     llama_memory_can_shift(cache.memory) &&
                     (params.type_k == GGML_TYPE_F16 || params.type_k == GGML_TYPE_F32);
    max_position = position_table ? model.trained_length : MAX_POSITION;
    follow_context();
}

// Ties everything to the llama_context that has just been made.
void Context::follow_context() {
    cache.follow(raw = owned.get());
    native_batch.emplace(raw);
    n_cells = llama_n_ctx_seq(raw);
    max_length = std::min(max_position, n_cells);
    if (longest > 0) max_length = std::min(max_length, longest);
    if (for_embeddings && !embeds_in_parts) max_length = std::min<int64_t>(max_length, n_ubatch);
    llama_set_abort_callback(raw, between_operations, this);
}

void Context::end_planning() {
    if (planning_thread == std::this_thread::get_id() && planning) planning.unlock();
}

// ggml's evaluation callback.
bool Context::visit_node(ggml_tensor * node, bool ask, void * data) {
    Context & context = *static_cast<Context *>(data);
    if (!context.watch.is_recording()) return false;
    context.end_planning();
    return context.watch.visit(node, ask);
}

// llama.cpp's abort callback. It runs hundreds of times for each token, so it must stay cheap.
bool Context::between_operations(void * data) {
    Context & context = *static_cast<Context *>(data);
    context.end_planning();
    PyObject * function = breakpoint.load(std::memory_order_acquire);
    if (Call * call = function ? Call::current() : nullptr) call->call_python(function, "");
    return context.should_abort();
}

bool Context::should_abort() const {
    if (!may_abort) return false;
    const bool flagged = is_set(abort_flag);
    Call * call = Call::current();
    return call ? call->aborting = flagged || call->interrupted() : flagged;
}

void Context::set_causal(bool causal) {
    if (causal != non_causal) return;
    llama_set_causal_attn(raw, causal);
    non_causal = !causal;
    will_replan = true;
}

// Makes one call to llama.cpp, with at most n_batch entries. Throws unless all were computed.
void Context::compute(const Entry * first, size_t count, bool encode, bool interruptible) {
    struct OnReturn {
        Context & context;
        ~OnReturn() {
            context.may_abort = false;
            if (context.planning) context.planning.unlock();
        }
    } on_return{*this};
    may_abort = interruptible;
    GpuLock gpu;
    do {
        if (should_abort()) throw aborted();
    } while (takes_gpu_lock && !gpu.try_lock_briefly());
    may_abort = interruptible && !(cache.recurrent && count <= SHORT_BATCH);

    threads.before_compute();
    int32_t status;
    loans.note_own_compute();
    try {
        set_causal(!first->media || !first->media->non_causal);
        planning_thread = std::this_thread::get_id();
        if (will_replan) planning.lock();
        status = native_batch->process(first, count, encode);
        threads.after_compute();
        if (takes_gpu_lock) llama_synchronize(raw);  // the GPU must be done before the lock is free
    } catch (const std::exception &) {
        drop_caches();
        throw;
    }
    if (status == CACHE_FULL) {
        throw context_full(concat("the context's ", llama_n_ctx(raw), " cells have no room for ",
                                  count, " more tokens"),
                           {"remove some sequence"}, {"n_ctx"});
    }
    logits.forget("the last decode did not finish");  // `decode` sets them after its last call
    if (status == DECODED) {
        reserved.used(count, n_ubatch);
        loans.clear_pending_edit();
        will_replan = false;
        return;
    }
    // An aborted recurrent graph may also have moved the states of sequences outside the batch.
    if (status != ABORTED || cache.recurrent) drop_caches();
    if (status == ABORTED) throw aborted();
    throw PythonError("NativeError", "decoding failed with status ", status,
                      Call::current()->logged_errors());
}

// The same for entries that the caller gave, which is what a watcher wants to see.
void Context::compute_watched(const Entry * first, size_t count, bool encode) {
    watch.record(first, count, [&] { compute(first, count, encode, /*interruptible=*/true); });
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
    Call::current()->defers_logs = true;
    delete &context_of(context);
}

void pyllama_context_resync(pyllama_context * context, bool loan_begins) {
    context_of(context).loans.resync(loan_begins);
}

void pyllama_set_breakpoint(uintptr_t function) { breakpoint = (PyObject *) function; }
