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
void pyllama_close_gate(void);
void pyllama_dismiss_team(void);
// Has every graph call `function`, which must never be freed, after each operation. 0 ends that.
void pyllama_set_checkpoint(uintptr_t function);

// Each of the three structs below is the visible head of a C++ object.

struct pyllama_model {
    struct llama_model * raw;
    const struct llama_vocab * vocab;
    int32_t n_vocab;
    bool on_gpu;
    // Token t is spelled piece_bytes[piece_offsets[t] : piece_offsets[t + 1]].
    const char * piece_bytes;
    const size_t * piece_offsets;
};

struct pyllama_context {
    struct llama_context * raw;
    int32_t max_length;  // of one sequence
};

struct pyllama_sampler {
    struct llama_sampler * raw;
};

void pyllama_start_backends(void);
struct pyllama_model * pyllama_model_load(const char * path, struct llama_model_params params,
                                          uintptr_t progress);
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
};

struct pyllama_context * pyllama_context_new(struct pyllama_model * model,
                                             struct llama_context_params params, bool serialize);
void pyllama_context_free(struct pyllama_context * context);
void pyllama_context_set_adapters(struct pyllama_context * context,
                                  struct llama_adapter_lora ** adapters, float * scales,
                                  size_t count);
void pyllama_context_resync(struct pyllama_context * context);  // after raw calls

// Decodes and samples. The result, valid until the next step, is its own length and then for each
// run with a sampler: a count n and n tokens. A sampler that failed gives ~n.
const int32_t * pyllama_step(struct pyllama_context * context, const struct pyllama_run * runs,
                             size_t n_runs, const llama_token * tokens, const int32_t * abort);
void pyllama_logits(struct pyllama_context * context, int64_t index, float * logits);
void pyllama_encode(struct pyllama_context * context, const llama_token * tokens, int32_t count,
                    const int32_t * abort);
// Writes a row for each text, or without pooling a row for each token.
void pyllama_embed(struct pyllama_context * context, const llama_token * tokens,
                   const int32_t * lengths, size_t n_texts, float * rows, size_t width,
                   const int32_t * abort);

int32_t pyllama_memory_length(struct pyllama_context * context, int32_t seq);
int32_t pyllama_memory_cached(struct pyllama_context * context, int32_t seq);
const llama_token * pyllama_memory_tokens(struct pyllama_context * context, int32_t seq);
bool pyllama_memory_can_truncate(struct pyllama_context * context, int32_t seq, int32_t length);
void pyllama_memory_remove(struct pyllama_context * context, int32_t seq, int32_t start,
                           int32_t stop, bool approximate);
void pyllama_memory_copy(struct pyllama_context * context, int32_t source, int32_t target,
                         int32_t length);
void pyllama_memory_shift(struct pyllama_context * context, int32_t seq, int32_t start,
                          int32_t stop, int32_t delta, int32_t divisor);
void pyllama_memory_restore(struct pyllama_context * context, int32_t seq,
                            const llama_token * tokens, int32_t count, const uint8_t * cache,
                            size_t size);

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
};

struct pyllama_sampler * pyllama_sampler_new(const struct pyllama_model * model,
                                             const struct pyllama_sampling * sampling,
                                             const llama_logit_bias * biases, size_t n_biases,
                                             const char ** dry_breakers, size_t n_dry_breakers,
                                             const int32_t * grammar, size_t grammar_size,
                                             const llama_token * prompt, size_t prompt_length);
struct pyllama_sampler * pyllama_sampler_clone(const struct pyllama_sampler * sampler);
void pyllama_sampler_free(struct pyllama_sampler * sampler);
void pyllama_sampler_reset(struct pyllama_sampler * sampler);
void pyllama_sampler_accept(struct pyllama_sampler * sampler, llama_token token);
void pyllama_sampler_forbid(struct pyllama_sampler * sampler, float * logits);
void pyllama_sampler_check(const struct pyllama_sampler * sampler,
                           struct pyllama_context * context);
void pyllama_sampler_raise(struct pyllama_sampler * sampler);  // what failed in the last step
llama_token pyllama_sample(struct pyllama_sampler * sampler, struct pyllama_context * context,
                           int64_t index);
llama_token pyllama_sample_logits(struct pyllama_sampler * sampler, const float * logits);

#ifdef __cplusplus
}
#endif

#endif
