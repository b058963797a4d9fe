// The C floor: llama.cpp driven from plain C, with no checks and no Python.
//
//   floor MODEL THREADS N_CTX USERS PROMPT_TOKENS NEW_TOKENS greedy|default unified|split flash|plain
//
// All prompts go in one batch, and then every step decodes one token for each user. After a short
// warm-up it prints, as JSON, the seconds that took and its peak resident memory.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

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

static struct llama_sampler * new_sampler(bool greedy, uint32_t seed) {
    struct llama_sampler * chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    if (greedy) {
        llama_sampler_chain_add(chain, llama_sampler_init_greedy());
        return chain;
    }
    llama_sampler_chain_add(chain, llama_sampler_init_top_k(40));
    llama_sampler_chain_add(chain, llama_sampler_init_top_p(0.95f, 1));
    llama_sampler_chain_add(chain, llama_sampler_init_min_p(0.05f, 1));
    llama_sampler_chain_add(chain, llama_sampler_init_temp(0.8f));
    llama_sampler_chain_add(chain, llama_sampler_init_dist(seed));
    return chain;
}

static void add(struct llama_batch * batch, llama_token token, int pos, int seq, bool logits) {
    const int at = batch->n_tokens++;
    batch->token[at] = token;
    batch->pos[at] = pos;
    batch->n_seq_id[at] = 1;
    batch->seq_id[at][0] = seq;
    batch->logits[at] = logits;
}

static double serve(struct llama_context * ctx, int users, int prompt, int fresh, bool greedy) {
    const struct llama_vocab * vocab = llama_model_get_vocab(llama_get_model(ctx));
    struct llama_batch batch = llama_batch_init(users * prompt, 0, 1);
    struct llama_sampler * samplers[users];
    llama_token tokens[users];
    char piece[256];
    llama_memory_clear(llama_get_memory(ctx), false);

    const int64_t start = ggml_time_us();
    for (int user = 0; user < users; user++) {
        samplers[user] = new_sampler(greedy, user);
        for (int pos = 0; pos < prompt; pos++) {  // the same tokens as in workloads.py
            add(&batch, 20 + (user * 7 + pos * 13) % 89, pos, user, pos == prompt - 1);
        }
    }
    for (int step = 0; step < fresh; step++) {
        require(llama_decode(ctx, batch) == 0, "cannot decode");
        for (int user = 0; user < users; user++) {
            const int index = step == 0 ? (user + 1) * prompt - 1 : user;
            tokens[user] = llama_sampler_sample(samplers[user], ctx, index);
            llama_token_to_piece(vocab, tokens[user], piece, sizeof piece, 0, false);
        }
        batch.n_tokens = 0;
        for (int user = 0; user < users; user++) add(&batch, tokens[user], prompt + step, user, true);
    }
    const double seconds = (ggml_time_us() - start) / 1e6;

    for (int user = 0; user < users; user++) llama_sampler_free(samplers[user]);
    llama_batch_free(batch);
    return seconds;
}

int main(int argc, char ** argv) {
    require(argc == 10, "see the head of floor.c for its arguments");
    const int users = atoi(argv[4]), prompt = atoi(argv[5]), fresh = atoi(argv[6]);
    const bool greedy = strcmp(argv[7], "greedy") == 0;

    llama_log_set(silent, NULL);
    llama_backend_init();
    struct llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "cannot load the model");
    struct llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = atoi(argv[2]);
    params.n_ctx = atoi(argv[3]);
    params.n_seq_max = users;
    params.kv_unified = strcmp(argv[8], "unified") == 0;
    params.flash_attn_type = strcmp(argv[9], "flash") == 0 ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                                                           : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context * ctx = llama_init_from_model(model, params);
    require(ctx, "cannot create the context");

    serve(ctx, 1, prompt, 8, greedy);
    const double seconds = serve(ctx, users, prompt, fresh, greedy);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("{\"seconds\": %f, \"megabytes\": %f}\n", seconds, usage.ru_maxrss / 1024.0);

    llama_free(ctx);
    llama_model_free(model);
    return 0;
}
