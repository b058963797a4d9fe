// How many threads a context computes with: it measures, and does as ThreadPolicy decides.
#pragma once

#include "context/thread_policy.h"
#include "llama.h"
#include "platform/cpu_times.h"

namespace pyllama {

class Threads {
public:
    // Unless `adaptive`, the counts that the context was made with are obeyed.
    Threads(llama_context * context, bool adaptive)
        : context(context), adaptive(adaptive && llama_n_threads(context) > 1),
          policy(llama_n_threads(context)) {}

    void before_compute();
    void after_compute();

private:
    struct Reading {
        double time = -INFINITY;
        cpu_times::Team team;
    };

    Reading read();
    void apply();
    void look_for_free_cores();

    llama_context * const context;
    bool adaptive;
    bool started = false;
    ThreadPolicy policy;
    double computed_at = -INFINITY;
    Reading last;
    Reading last_look;  // for free cores
    double spare_at_last_look = 0;
};

}  // namespace pyllama
