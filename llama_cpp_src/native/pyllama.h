// pyllama's own native functions, for `pyllama.raw` and `pyllama.core` alone. They validate what
// they are given, and raise through the guard. They are not public, and change without notice.
// A uintptr_t is the id() of a Python object.
#ifndef PYLLAMA_H
#define PYLLAMA_H

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

void pyllama_install_guard(uintptr_t error_type_finder, uintptr_t log_sink, uintptr_t main_ident);
void pyllama_begin_exit(void);
void pyllama_release_team(void);  // ends the calling thread's OpenMP workers
// Has every graph call the Python `function` after each operation, until this is called with 0. The
// function must never be freed.
void pyllama_set_breakpoint(uintptr_t function);

// A flag that one thread sets while others read it. Python owns it, but leaves its field to these
// two functions: CFFI's reads and writes are not atomic, and the GIL does not hold back C++.
struct pyllama_flag {
    bool atomic_value;
};

bool pyllama_query_flag(const struct pyllama_flag * flag);
void pyllama_query_set_flag(struct pyllama_flag * flag, bool value);

// pyllama_model, pyllama_context and pyllama_sampler are each the base of a C++ class, and hold the
// fields that Python may read.

struct mtmd_context;
struct mtmd_input_chunk;

struct pyllama_model {
    struct llama_model * raw;
    const struct llama_vocab * vocab;
    int32_t n_vocab;
    bool on_gpu;
    // llama.cpp's log lines about `kv_overrides`, which are its only report of what it applied.
    const char * override_log;
    // NULL if there is none. Pass it only to those of mtmd's functions that do not change it.
    struct mtmd_context * projector;
    // Token t is spelled piece_bytes[piece_offsets[t] : piece_offsets[t + 1]].
    const char * piece_bytes;
    const size_t * piece_offsets;
};

struct pyllama_context {
    struct llama_context * raw;
    int32_t max_length;  // the most tokens that one sequence can have
    int32_t n_cells;     // the cells that a sequence can draw on
    int32_t n_sequences;
    bool can_generate;
    // Python sets this for a cache that cannot be cut into pages. A snapshot then has all of it.
    bool saves_whole;
    // These record what raw calls have set, which the context cannot describe in a saved state.
    bool raw_adapters;
    bool raw_computation;  // a control vector, the kind of attention, or training
    int32_t raw_threads;   // the number of threads, or 0 if no raw call has set it
    int64_t drafted_tokens, accepted_tokens;  // in all its steps
    uintptr_t watchers;  // Python sets it to its `Watchers`; it is 0 again once they have all gone
};

// Which drafts a step chooses for a sampler. All but the first include forced tokens.
enum pyllama_drafts {
    PYLLAMA_NO_DRAFTS,
    PYLLAMA_FORCED_DRAFTS,
    PYLLAMA_LOOKUP_DRAFTS,
    PYLLAMA_OFFERED_DRAFTS,  // the guesses of pyllama_query_offer
};

enum pyllama_draft_limits {
    PYLLAMA_MAX_DRAFT_BATCH = 64,      // the tokens that drafts may fill a batch up to
    PYLLAMA_MAX_DRAFTING_STREAMS = 8,  // more than these keep the machine busy without drafts
};

struct pyllama_guess {
    llama_token token;
    float chance;  // that it is right, if all the guesses before it are
};

struct pyllama_sampler {
    struct llama_sampler * raw;
    enum pyllama_drafts drafts;  // Python sets it
    // Filled in if `logprobs` was asked for. For each token that the last call sampled, there is an
    // entry for that token, and then one for each of the likeliest tokens.
    const llama_logit_bias * reports;  // `bias` is the log-probability
    size_t n_reports;
};

// Called at import if the back ends are modules. Returns false if none of them suits this CPU.
bool pyllama_load_backends(const char * folder);
void pyllama_start_backends(void);
struct pyllama_model * pyllama_model_load(const char * path, struct llama_model_params params,
                                          uintptr_t progress);
bool pyllama_file_has_tensor(const char * path, const char * name);
void pyllama_model_free(struct pyllama_model * model);
// Writes each token's llama_token_attr, with the sign bit set if the token ends generation.
void pyllama_model_token_attributes(const struct pyllama_model * model, int32_t * attributes);
// Like llama_tokenize, these two return minus the size needed if the buffer is too small.
int32_t pyllama_tokenize(const struct pyllama_model * model, const char * text, int32_t length,
                         llama_token * tokens, int32_t capacity, bool add_special,
                         bool parse_special);
int64_t pyllama_detokenize(const struct pyllama_model * model, const llama_token * tokens,
                           size_t count, char * text, size_t capacity, bool special);
void pyllama_quantize(const char * source, const char * target,
                      const llama_model_quantize_params * params);

struct llama_adapter_lora * pyllama_adapter_load(struct pyllama_model * model, const char * path);
void pyllama_adapter_free(struct llama_adapter_lora * adapter);

// A part of a picture, or a row of a user's embeddings. It is decoded whole or not at all, and in a
// sequence it stands as `count` tokens that all have its id. Python owns it.
struct pyllama_media {
    llama_token id;  // below LLAMA_TOKEN_NULL
    int32_t count;
    int32_t n_positions;    // how far it advances the position
    int32_t last_position;  // its highest position, counted from its first
    bool non_causal;
    // NULL unless the model uses M-RoPE. Each token then has four offsets followed by four factors.
    // Its position on each axis is offset + factor * the position at which the chunk starts.
    const int32_t * positions;
    float * embeddings;  // a row for each token; NULL until they are about to be written
    struct pyllama_flag encoded;  // whether `embeddings` have been written
};

void pyllama_projector_load(struct pyllama_model * model, const char * path, int32_t n_threads,
                            bool use_gpu, int32_t max_image_tokens);
void pyllama_media_positions(const struct mtmd_input_chunk * chunk, int32_t * positions);
void pyllama_projector_encode(struct pyllama_model * model, const struct mtmd_input_chunk * chunk,
                              struct pyllama_media * media, const struct pyllama_flag * abort);
// For a thread that waits for another to finish encoding. Raises if it must stop waiting.
void pyllama_projector_check_may_wait(struct pyllama_model * model,
                                      const struct pyllama_flag * abort);
// The context keeps the pointer `media` until no sequence has its id, and the second function is
// called. That one writes the ids that are left, and returns how many there are.
void pyllama_query_add_media(struct pyllama_context * context, const struct pyllama_media * media);
size_t pyllama_query_drop_unused_media(struct pyllama_context * context, llama_token * ids);

// Consecutive tokens of one sequence, and what to sample after them.
struct pyllama_run {
    int32_t seq;
    int32_t pos;  // -1 continues the sequence
    int32_t count;
    int32_t outputs;  // how many of its last tokens get logits
    struct pyllama_sampler * sampler;  // may be NULL
    // 0, or a Python function that draws with `sampler` in the step's place. It gets the index of
    // the logits in the batch, and returns the token, or LLAMA_TOKEN_NULL if it failed.
    uintptr_t draw_in_python;
    int32_t drafted;  // how many of its last tokens are guesses, kept only while sampling agrees
    int32_t limit;  // the most tokens to sample
    // Sampling stops after a token that has a byte b for which bit b % 64 is set here.
    uint64_t pause;
    // The step's outcome, valid until the next step.
    const llama_token * sampled;
    int32_t n_sampled;
    bool failed;  // the sampler failed after those tokens; pyllama_sampler_raise raises its error
};

struct pyllama_context_options {
    bool serialize;         // take turns with other contexts on the GPU
    bool adaptive_threads;  // use fewer threads while the machine is busy
    bool position_table;    // the model's file has a table of position embeddings
    int32_t longest;        // a further limit on a sequence's length, or 0
    // The model is a decoder whose embedding is its last token's, so it can read a text in parts.
    bool pools_last_token;
    bool watchable;  // this needs a callback for each graph, which has ggml wait for each device
    size_t max_checkpoint_bytes;
    // The size of its compute buffer on the host, which takes memory only once it is written to.
    size_t compute_bytes;
};

// The bytes in one type of buffer.
struct pyllama_buffers {
    ggml_backend_dev_t device;  // may be NULL for the host
    bool mappable;  // the weights lie there as they do in the file, so they can be mapped
    size_t weights, cache, compute;
};

// Loads a model and makes a context, allocating none of their buffers. Returns how many rows it
// wrote, which is 0 if it failed.
size_t pyllama_dry_run(const char * path, struct llama_model_params model_params,
                       struct llama_context_params params, struct pyllama_buffers * rows,
                       size_t capacity);
// The bytes that all contexts have allocated and not yet written to.
size_t pyllama_query_reserved_memory(void);
struct pyllama_context * pyllama_context_new(struct pyllama_model * model,
                                             struct llama_context_params params,
                                             struct pyllama_context_options options);
void pyllama_context_free(struct pyllama_context * context);
// Replaces `raw`, which must never have been lent out, by a context of another size. The sequences
// keep their tokens, and with `keep_cache` their cells, even if it fails.
void pyllama_context_resize(struct pyllama_context * context, uint32_t n_ctx, bool keep_cache,
                            size_t compute_bytes);
// `directions` is a control vector, with a row for each layer but the first. It may be empty.
void pyllama_context_set_adapters(struct pyllama_context * context,
                                  struct llama_adapter_lora ** adapters, float * scales,
                                  size_t count, const float * directions, size_t n_directions,
                                  bool keep_caches);
// Called when a loan of the context's raw pointer begins, and when it ends.
void pyllama_context_resync(struct pyllama_context * context, bool loan_begins);

void pyllama_step(struct pyllama_context * context, struct pyllama_run * runs, size_t n_runs,
                  const llama_token * tokens, const struct pyllama_flag * abort);
void pyllama_logits(struct pyllama_context * context, int64_t index, float * logits);
void pyllama_encode(struct pyllama_context * context, const llama_token * tokens, int32_t count,
                    const struct pyllama_flag * abort);
// Computes a text that is in no sequence, for the context's watchers to see.
void pyllama_run_aside(struct pyllama_context * context, const llama_token * tokens, int32_t count,
                       bool outputs, const struct pyllama_flag * abort);
// Writes a row for each text, or without pooling a row for each token.
void pyllama_embed(struct pyllama_context * context, const llama_token * tokens,
                   const int32_t * lengths, size_t n_texts, float * rows, size_t width,
                   const struct pyllama_flag * abort);

// A function whose name starts with pyllama_query_ is quick, and keeps the GIL.
int32_t pyllama_query_length(struct pyllama_context * context, int32_t seq);
int32_t pyllama_query_cached(struct pyllama_context * context, int32_t seq);
bool pyllama_query_is_approximate(struct pyllama_context * context, int32_t seq);
void pyllama_query_all_cached(struct pyllama_context * context, int32_t * lengths);
const llama_token * pyllama_query_tokens(struct pyllama_context * context, int32_t seq);
bool pyllama_query_can_truncate(struct pyllama_context * context, int32_t seq, int32_t length);
// Writes, for each sequence, how many of the first `tokens` a copy of it would have in its cache.
void pyllama_query_prefixes(struct pyllama_context * context, const llama_token * tokens,
                            int32_t count, int32_t * lengths);
// The cells that `seqs` take, together with the first `prefix_length` tokens of `prefix_seq`.
int32_t pyllama_query_cells(struct pyllama_context * context, const int32_t * seqs, size_t count,
                            int32_t prefix_seq, int32_t prefix_length);

void pyllama_memory_remove(struct pyllama_context * context, int32_t seq, int32_t start,
                           int32_t stop, bool approximate);
void pyllama_memory_copy(struct pyllama_context * context, int32_t source, int32_t target,
                         int32_t length);
void pyllama_memory_shift(struct pyllama_context * context, int32_t seq, int32_t start,
                          int32_t stop, int32_t delta, int32_t divisor);
void pyllama_memory_restore(struct pyllama_context * context, int32_t seq,
                            const llama_token * tokens, int32_t count, const uint8_t * cache,
                            size_t size);
// Returns the size of the sequence's checkpoints, and writes them unless `out` is NULL.
size_t pyllama_memory_save_checkpoints(struct pyllama_context * context, int32_t seq,
                                       uint8_t * out);
void pyllama_memory_restore_checkpoints(struct pyllama_context * context, int32_t seq,
                                        const uint8_t * bytes, size_t size);

// Pages and snapshots are explained in context/pages.cpp. `spare` is an empty sequence. A function
// that saves returns the size that it wrote. If `out` is NULL, it returns the room that it needs.
struct pyllama_page {
    int32_t start;  // it is used from here to the start of the next page
    const uint8_t * cells;
    size_t size;
};

size_t pyllama_memory_save_page(struct pyllama_context * context, int32_t seq, int32_t spare,
                                int32_t start, int32_t stop, uint8_t * out, size_t room);
// Writes the lengths at which a snapshot is worth saving, the longest first, and returns how many.
size_t pyllama_query_snapshots(struct pyllama_context * context, int32_t seq, int32_t * lengths,
                               size_t room);
size_t pyllama_memory_save_snapshot(struct pyllama_context * context, int32_t seq, int32_t length,
                                    uint8_t * out, size_t room);
// Makes the sequence hold `tokens`. It must have cached just those before the first page. If that
// fails, the sequence is left empty.
void pyllama_memory_load_pages(struct pyllama_context * context, int32_t seq, int32_t spare,
                               const llama_token * tokens, int32_t count,
                               const struct pyllama_page * pages, size_t n_pages,
                               const uint8_t * snapshot, size_t snapshot_size);
// Sequences of different scopes have no influence on each other's checkpoints.
void pyllama_query_set_scope(struct pyllama_context * context, int32_t seq, int64_t scope);
// Asks for a checkpoint at this length, where the sequence will part from a text that was saved.
void pyllama_query_expect_branch(struct pyllama_context * context, int32_t seq, int32_t length);

struct pyllama_sampling {
    float temperature, temperature_range, temperature_exponent;
    int32_t top_k;
    float top_p, min_p, typical_p, top_n_sigma, xtc_probability, xtc_threshold;
    float repeat_penalty, frequency_penalty, presence_penalty;
    int32_t penalty_last_n;
    float dry_multiplier, dry_base;
    int32_t dry_allowed_length, dry_last_n;
    int32_t mirostat;
    float mirostat_tau, mirostat_eta, adaptive_target, adaptive_decay;
    bool infill, ignore_eos;
    uint32_t seed;
    int32_t logprobs;  // -1 for none
    const llama_logit_bias * biases;
    const char ** breakers;   // DRY's sequence breakers
    const int32_t * program;  // a compiled GBNF grammar
    // A Lark grammar, or NULL. With it come what errors call it, the file of llguidance's
    // extension, and the tokens after which it starts to apply.
    const char * lark;
    const char * lark_subject;
    const char * llguidance_library;
    const llama_token * trigger;
    const llama_token * prompt;  // the end of the prompt, for the penalties that look back
    size_t n_biases, n_breakers, n_program, n_trigger, n_prompt;
};

struct pyllama_sampler * pyllama_sampler_new(const struct pyllama_model * model,
                                             const struct pyllama_sampling * sampling);
struct pyllama_sampler * pyllama_sampler_clone(const struct pyllama_sampler * sampler);
void pyllama_sampler_free(struct pyllama_sampler * sampler);
// From now on, the sampler follows the raw calls that change it.
void pyllama_sampler_lend(struct pyllama_sampler * sampler);
// Returns how many tokens it has accepted, and writes them unless `tokens` is NULL.
size_t pyllama_query_accepted(struct pyllama_sampler * sampler, llama_token * tokens);
void pyllama_sampler_reset(struct pyllama_sampler * sampler);
void pyllama_sampler_accept(struct pyllama_sampler * sampler, llama_token token);
void pyllama_sampler_forbid(struct pyllama_sampler * sampler, float * logits);
void pyllama_sampler_report(struct pyllama_sampler * sampler, const float * logits,
                            llama_token token);
// Writes up to `room` tokens that the constraint makes near certain, and returns how many.
size_t pyllama_sampler_forced(struct pyllama_sampler * sampler, llama_token * tokens, size_t room);
// Gives the sampler guesses at its next tokens. Steps send as many of them as should pay.
void pyllama_query_offer(struct pyllama_sampler * sampler, const struct pyllama_guess * guesses,
                         size_t count);
// Writes the time that a draft of the first 0 to `count` such guesses should save, in a batch of
// `streams` and after `length` tokens (speculation/costs.h).
void pyllama_query_gains(struct pyllama_sampler * sampler, const struct pyllama_guess * guesses,
                         size_t count, size_t streams, size_t length, double * gains);
// Raises the error that the sampler met in the last step, if there was one.
void pyllama_sampler_raise(struct pyllama_sampler * sampler);
llama_token pyllama_sample(struct pyllama_sampler * sampler, struct pyllama_context * context,
                           int64_t index);
llama_token pyllama_sample_logits(struct pyllama_sampler * sampler, const float * logits);

#ifdef __cplusplus
}
#endif

#endif
