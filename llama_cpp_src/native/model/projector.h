// A model's multimodal projector, which turns pictures into embeddings. Any thread may cut a
// picture into tiles with it, but only one at a time encodes.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "pyllama.h"

namespace pyllama {

class Projector {
public:
    Projector(const llama_model * model, const char * path, int32_t n_threads, bool use_gpu,
              int32_t max_image_tokens);
    Projector(const Projector &) = delete;
    ~Projector();

    void encode(const mtmd_input_chunk * chunk, pyllama_media & media, const pyllama_flag * abort);

    mtmd_context * raw = nullptr;

private:
    static bool between_operations(ggml_tensor * node, bool asking, void * self);

    const size_t width;
    const bool on_gpu;
    const int32_t n_threads;
    std::timed_mutex lock;  // mtmd has one graph and one output buffer
    // Who holds `lock`. A forked child or a signal handler that waited for it would wait for ever.
    std::atomic<pid_t> holding_process{0};
    std::atomic<std::thread::id> holding_thread;
    const pyllama_flag * abort_flag = nullptr;
    bool stopped = false;  // the graph in progress has been ended early
};

}  // namespace pyllama
