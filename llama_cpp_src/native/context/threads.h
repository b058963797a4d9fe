// Sets how many threads a context computes with. It takes the measurements, and ThreadPolicy
// decides.
#pragma once

#include "context/thread_policy.h"
#include "llama.h"
#include "platform/cpu_times.h"

namespace pyllama {

class Threads {
public:
    // Unless `adaptive` is set, the context keeps the thread counts that it was made with.
    Threads(llama_context * const & context, bool adaptive)
        : context(context), adaptive(adaptive && llama_n_threads(context) > 1),
          policy(llama_n_threads(context)) {}

    // Gives a new llama_context the count that the one before it had come to.
    void follow_context() {
        if (adaptive) llama_set_n_threads(context, policy.count(), policy.count());
    }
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

    llama_context * const & context;  // the Cache's, which a resize replaces
    bool adaptive;
    bool started = false;
    ThreadPolicy policy;
    double computed_at = -INFINITY;
    Reading last;       // the reading from which waiting is measured
    Reading last_look;  // the reading from which free cores are measured
    double spare_at_last_look = 0;
};

}  // namespace pyllama
