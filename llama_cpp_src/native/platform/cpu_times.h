// What the kernel's scheduler has counted, in seconds. Only Linux has these counts.
#pragma once

#include <cstdint>
#include <optional>

namespace pyllama::cpu_times {

// Totals for the threads that compute a graph together, which OpenMP calls a team.
struct Team {
    double ran = 0;  // time on a core
    // Time spent ready to run but without a core. Sleep and a hypervisor's time do not count.
    double waited = 0;
    double turns = 0;  // how many times a thread was given a core
    // A hash of the threads' ids. Two readings can be compared only if it is the same.
    uint64_t identity = 0;
};

// Totals for the `size` threads that compute for the calling thread.
std::optional<Team> team(int size);

// The total time that the cores of the affinity mask have been idle, or ran work of low priority.
double spare();

// How many cores other processes leave free at this moment, up to `wanted`.
int cores_left(int wanted);

}  // namespace pyllama::cpu_times
