// What the kernel's scheduler has counted, in seconds. Only Linux tells.
#pragma once

#include <cstdint>
#include <optional>

namespace pyllama::cpu_times {

struct Team {
    double ran = 0;
    double waited = 0;  // ready, but with no core; not time asleep, or taken by a hypervisor
    double turns = 0;   // on a core
    uint64_t identity = 0;  // totals can be compared only if they are of the same threads
};

// Totals for the `size` threads that compute for the calling thread.
std::optional<Team> team(int size);

// The time that the cores in the affinity mask were idle, or ran work of low priority.
double spare();

// How many cores other processes leave at this moment, if that is fewer than `wanted`.
int cores_left(int wanted);

}  // namespace pyllama::cpu_times
