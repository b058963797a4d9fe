// The baseline for pyllama's overhead: llama.cpp driven from plain C, with no checks and no Python.
//
//   floor MODEL THREADS N_CTX USERS PROMPT_TOKENS NEW_TOKENS unified|split flash|plain BATCH
//
// The prompts are decoded first, and then every step decodes one greedy token for each user. After a
// short warm-up it prints the seconds that took, as JSON.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static void silent(enum ggml_log_level level, const char * text, void * data) {
    (void) level, (void) text, (void) data;
}

static void require(bool condition, const char * failure) {
    if (!condition) {
        fprintf(stderr, "floor: %s\n", failure);
        exit(1);
    }
}

static void add(struct llama_batch * batch, llama_token token, int pos, int seq, bool logits) {
    const int at = batch->n_tokens++;
    batch->token[at] = token;
    batch->pos[at] = pos;
    batch->n_seq_id[at] = 1;
    batch->seq_id[at][0] = seq;
    batch->logits[at] = logits;
}

// Decodes and empties the batch. Each user with an output in it gets its next token.
static void run(struct llama_context * ctx, struct llama_sampler * sampler,
                struct llama_batch * batch, llama_token * next) {
    const struct llama_vocab * vocab = llama_model_get_vocab(llama_get_model(ctx));
    char piece[256];
    require(llama_decode(ctx, *batch) == 0, "cannot decode");
    for (int at = 0; at < batch->n_tokens; at++) {
        if (!batch->logits[at]) continue;
        const llama_token token = llama_sampler_sample(sampler, ctx, at);
        llama_token_to_piece(vocab, token, piece, sizeof piece, 0, false);
        next[batch->seq_id[at][0]] = token;
    }
    batch->n_tokens = 0;
}

// Answers every user, and returns the seconds that took.
static double serve(struct llama_context * ctx, int users, int prompt, int new_tokens) {
    const int size = llama_n_batch(ctx);
    require(users <= size, "a batch must hold a token of every user");
    struct llama_batch batch = llama_batch_init(size, 0, 1);
    struct llama_sampler * sampler = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(sampler, llama_sampler_init_greedy());
    llama_token next[users];
    llama_memory_clear(llama_get_memory(ctx), false);

    const int64_t start = ggml_time_us();
    for (int user = 0; user < users; user++) {
        for (int pos = 0; pos < prompt; pos++) {  // the same tokens as in workloads.py
            if (batch.n_tokens == size) run(ctx, sampler, &batch, next);
            add(&batch, 20 + (user * 7 + pos * 13) % 89, pos, user, pos == prompt - 1);
        }
        // Only whole prompts share a batch: llama.cpp would cut unequal parts into small pieces.
        if (user == users - 1 || batch.n_tokens + prompt > size) run(ctx, sampler, &batch, next);
    }
    for (int pos = prompt; pos < prompt + new_tokens - 1; pos++) {
        for (int user = 0; user < users; user++) add(&batch, next[user], pos, user, true);
        run(ctx, sampler, &batch, next);
    }
    const double seconds = (ggml_time_us() - start) / 1e6;

    llama_sampler_free(sampler);
    llama_batch_free(batch);
    return seconds;
}

int main(int argc, char ** argv) {
    require(argc == 10, "see the head of floor.c for its arguments");
    const int users = atoi(argv[4]), prompt = atoi(argv[5]), new_tokens = atoi(argv[6]);

    llama_log_set(silent, NULL);
    llama_backend_init();
    struct llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "cannot load the model");
    struct llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = atoi(argv[2]);
    params.n_ctx = atoi(argv[3]);
    params.n_seq_max = users;
    params.kv_unified = strcmp(argv[7], "unified") == 0;
    params.flash_attn_type = strcmp(argv[8], "flash") == 0 ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                                                           : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.n_batch = params.n_ubatch = atoi(argv[9]);
    struct llama_context * ctx = llama_init_from_model(model, params);
    require(ctx, "cannot create the context");

    serve(ctx, 1, 32, 8);  // the warm-up
    printf("{\"seconds\": %f}\n", serve(ctx, users, prompt, new_tokens));

    llama_free(ctx);
    llama_model_free(model);
    return 0;
}
