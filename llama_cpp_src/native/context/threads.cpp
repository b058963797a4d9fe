#include "context/threads.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "platform/openmp.h"

namespace pyllama {
namespace {

// The least time between readings, so that tiny graphs do not pay for them. After a longer pause
// between computations, a new reading is taken, so that the pause is not measured.
constexpr double INTERVAL = 0.02;

double now() {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
}

}  // namespace

void Threads::before_compute() {
    // A count that the user has set through the raw API ends the adapting.
    adaptive = adaptive && llama_n_threads(context) == policy.count() &&
               llama_n_threads_batch(context) == policy.count();
    if (!adaptive) {
        return openmp::require_team(
            std::max(llama_n_threads(context), llama_n_threads_batch(context)));
    }
    if (!std::exchange(started, true)) policy.start(now(), cpu_times::cores_left(policy.count()));
    // This is needed every time: the caller may be another thread, or have released its team.
    apply();
    if (policy.wants_free_cores(now())) look_for_free_cores();
    if (policy.count() > 1 && now() - computed_at > INTERVAL) last = read();
}

void Threads::after_compute() {
    if (!adaptive) return;
    computed_at = now();
    if (policy.count() == 1 || computed_at - last.time < INTERVAL) return;
    const Reading before = std::exchange(last, read());
    if (!last.team.identity || last.team.identity != before.team.identity) return;
    policy.saw_waiting(last.time, last.time - before.time, last.team.waited - before.team.waited,
                       last.team.turns - before.team.turns);
    apply();
}

void Threads::look_for_free_cores() {
    const Reading before = std::exchange(last_look, read());
    const double spare_before = std::exchange(spare_at_last_look, cpu_times::spare());
    const bool same_team = last_look.team.identity == before.team.identity;
    const double ran = same_team ? last_look.team.ran - before.team.ran : 0;
    const double free = spare_at_last_look - spare_before + ran;
    policy.saw_free_cores(last_look.time, free / (last_look.time - before.time));
    apply();
}

void Threads::apply() {
    if (const int possible = openmp::possible_team(policy.count()); possible < policy.count()) {
        policy.saw_refusal(now(), possible);
    }
    const int count = policy.count();
    if (count == llama_n_threads(context)) return;
    llama_set_n_threads(context, count, count);
    // With one thread ggml never enters OpenMP, which would therefore keep its idle workers.
    if (count == 1) openmp::release_team();
    last = last_look = read();
    spare_at_last_look = cpu_times::spare();
}

Threads::Reading Threads::read() {
    const auto team = cpu_times::team(policy.count());
    return {now(), team.value_or(cpu_times::Team{})};
}

}  // namespace pyllama
