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
void pyllama_release_team(void);
// Has every graph call `function`, which must never be freed, after each operation. 0 ends that.
void pyllama_set_breakpoint(uintptr_t function);

// Each of the three structs below is the visible head of a C++ object.

struct mtmd_context;
struct mtmd_input_chunk;

struct pyllama_model {
    struct llama_model * raw;
    const struct llama_vocab * vocab;
    int32_t n_vocab;
    bool on_gpu;
    const char * override_log;  // what llama.cpp said of `kv_overrides`, which is all that it says
    struct mtmd_context * projector;  // or NULL; only for mtmd's functions that read it
    // Token t is spelled piece_bytes[piece_offsets[t] : piece_offsets[t + 1]].
    const char * piece_bytes;
    const size_t * piece_offsets;
};

struct pyllama_context {
    struct llama_context * raw;
    int32_t max_length;  // of one sequence
    int32_t n_sequences;
    bool can_generate;
    // What raw calls have set.
    bool raw_adapters;
    bool raw_computation;  // a control vector, the kind of attention, or training
    int32_t raw_threads;   // or 0
};

struct pyllama_sampler {
    struct llama_sampler * raw;
    // With `logprobs`, for each token of the last call: itself, and then the likeliest tokens.
    const llama_logit_bias * reports;  // `bias` is the log-probability
    size_t n_reports;
    size_t raw_changes;  // counts the raw calls that may have changed it
};

// At import, if the back ends are modules. False if none of them is for this CPU.
bool pyllama_load_backends(const char * folder);
void pyllama_start_backends(void);
struct pyllama_model * pyllama_model_load(const char * path, struct llama_model_params params,
                                          uintptr_t progress);
bool pyllama_file_has_tensor(const char * path, const char * name);
void pyllama_model_free(struct pyllama_model * model);
// Per token, its llama_token_attr, with the sign bit set if it ends generation.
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

// A part of a picture that is decoded whole or not at all. In a sequence it stands as `count` tokens
// that all have its id. Python owns it.
struct pyllama_media {
    llama_token id;  // below LLAMA_TOKEN_NULL
    int32_t count;
    int32_t n_positions;    // how far it advances the position
    int32_t last_position;  // the highest that it takes, from its first
    bool non_causal;
    // For M-RoPE, or NULL. Each token has four positions, then four factors of the first position.
    const int32_t * positions;
    float * embeddings;  // a row for each token
    bool encoded;        // whether those are written
};

void pyllama_projector_load(struct pyllama_model * model, const char * path, int32_t n_threads,
                            bool use_gpu, int32_t max_image_tokens);
void pyllama_media_positions(const struct mtmd_input_chunk * chunk, int32_t * positions);
void pyllama_projector_encode(struct pyllama_model * model, const struct mtmd_input_chunk * chunk,
                              struct pyllama_media * media, const int32_t * abort);
// The context refers to `media` from now on, until it has been let go of.
void pyllama_query_add_media(struct pyllama_context * context, const struct pyllama_media * media);
bool pyllama_query_drop_unused_media(struct pyllama_context * context, llama_token id);

// Consecutive tokens of one sequence, and what to sample after them.
struct pyllama_run {
    int32_t seq;
    int32_t pos;      // -1 continues the sequence
    int32_t count;
    int32_t outputs;  // how many of its last tokens get logits
    struct pyllama_sampler * sampler;  // may be NULL
    int32_t drafted;  // how many of its last tokens are guesses, kept only while sampling agrees
    int32_t limit;    // the most tokens to sample
    uint64_t pause;   // sample no further after a token with a byte b for which bit b % 64 is set
    // The step's outcome, valid until the next step.
    const llama_token * sampled;
    int32_t n_sampled;
    bool failed;  // after those tokens; pyllama_sampler_raise says how
};

struct pyllama_context_options {
    bool serialize;  // take turns with other contexts on the GPU
    bool adaptive_threads;
    bool position_table;  // the model's file has one
    int32_t longest;      // a further limit on a sequence, or 0
    bool pools_last_token;  // of a decoder, which can therefore take a text in parts
    size_t max_checkpoint_bytes;
    size_t compute_bytes;  // of the host's memory, which it writes to only when it computes
};

// The bytes in one type of buffer.
struct pyllama_buffers {
    ggml_backend_dev_t device;  // may be NULL for the host
    bool mappable;              // weights lie there as they do in the file
    size_t weights, cache, compute;
};

// Loads a model and makes a context, allocating none of their buffers. Returns how many rows it
// wrote, which is 0 if it failed.
size_t pyllama_dry_run(const char * path, struct llama_model_params model_params,
                       struct llama_context_params params, struct pyllama_buffers * rows,
                       size_t capacity);
size_t pyllama_query_reserved_memory(void);  // what contexts have allocated and not yet written to
struct pyllama_context * pyllama_context_new(struct pyllama_model * model,
                                             struct llama_context_params params,
                                             struct pyllama_context_options options);
void pyllama_context_free(struct pyllama_context * context);
void pyllama_context_set_adapters(struct pyllama_context * context,
                                  struct llama_adapter_lora ** adapters, float * scales,
                                  size_t count, bool keep_caches);
void pyllama_context_resync(struct pyllama_context * context, bool loan_begins);  // or ends

void pyllama_step(struct pyllama_context * context, struct pyllama_run * runs, size_t n_runs,
                  const llama_token * tokens, const int32_t * abort);
void pyllama_logits(struct pyllama_context * context, int64_t index, float * logits);
void pyllama_encode(struct pyllama_context * context, const llama_token * tokens, int32_t count,
                    const int32_t * abort);
// Writes a row for each text, or without pooling a row for each token.
void pyllama_embed(struct pyllama_context * context, const llama_token * tokens,
                   const int32_t * lengths, size_t n_texts, float * rows, size_t width,
                   const int32_t * abort);

// A function whose name starts with pyllama_query_ is quick, and keeps the GIL.
int32_t pyllama_query_length(struct pyllama_context * context, int32_t seq);
int32_t pyllama_query_cached(struct pyllama_context * context, int32_t seq);
bool pyllama_query_is_approximate(struct pyllama_context * context, int32_t seq);
void pyllama_query_all_cached(struct pyllama_context * context, int32_t * lengths);
const llama_token * pyllama_query_tokens(struct pyllama_context * context, int32_t seq);
bool pyllama_query_can_truncate(struct pyllama_context * context, int32_t seq, int32_t length);
void pyllama_query_prefixes(struct pyllama_context * context, const llama_token * tokens,
                            int32_t count, int32_t * lengths);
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
size_t pyllama_memory_save_checkpoints(struct pyllama_context * context, int32_t seq,
                                       uint8_t * out);
void pyllama_memory_restore_checkpoints(struct pyllama_context * context, int32_t seq,
                                        const uint8_t * bytes, size_t size);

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
    const char ** breakers;
    const int32_t * program;  // of a grammar
    const char * lark;        // or NULL; with it come the next two
    const char * lark_subject;
    const char * llguidance_library;
    const llama_token * trigger;
    const llama_token * prompt;
    size_t n_biases, n_breakers, n_program, n_trigger, n_prompt;
};

struct pyllama_sampler * pyllama_sampler_new(const struct pyllama_model * model,
                                             const struct pyllama_sampling * sampling);
struct pyllama_sampler * pyllama_sampler_clone(const struct pyllama_sampler * sampler);
void pyllama_sampler_free(struct pyllama_sampler * sampler);
void pyllama_sampler_lend(struct pyllama_sampler * sampler);  // follows raw calls from now on
// Returns how many tokens it has accepted, and writes them unless `tokens` is NULL.
size_t pyllama_query_accepted(struct pyllama_sampler * sampler, llama_token * tokens);
void pyllama_sampler_reset(struct pyllama_sampler * sampler);
void pyllama_sampler_accept(struct pyllama_sampler * sampler, llama_token token);
void pyllama_sampler_forbid(struct pyllama_sampler * sampler, float * logits);
void pyllama_sampler_report(struct pyllama_sampler * sampler, const float * logits,
                            llama_token token);
// Writes up to `room` tokens that the constraint makes near certain, and returns how many. Until
// the next such call, a step ends early where there is another draft that fits that room.
size_t pyllama_sampler_draft(struct pyllama_sampler * sampler, llama_token * draft, size_t room);
void pyllama_sampler_raise(struct pyllama_sampler * sampler);  // what failed in the last step
llama_token pyllama_sample(struct pyllama_sampler * sampler, struct pyllama_context * context,
                           int64_t index);
llama_token pyllama_sample_logits(struct pyllama_sampler * sampler, const float * logits);

#ifdef __cplusplus
}
#endif

#endif
