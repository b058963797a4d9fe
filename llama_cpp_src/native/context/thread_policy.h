// Decides how many threads to compute with, from measurements that it is given.
//
// ggml's threads meet at a barrier after each operation, so while one waits for a core, they all
// wait. On a busy machine, fewer threads are therefore faster.
//
// Say that 4 threads compute a token every 40 ms, and another process takes one of the 4 cores. One
// thread then waits for 20 ms of each token, which is 10 ms more than is tolerated. After two
// tokens that excess has passed 15 ms, and the count drops to 3. From then on the policy asks every
// 0.1 s how many cores are free, and goes back to 4 when they all are. If the waiting returns at
// once, it doubles the delay before it asks again.
//
// The policy reads no clock, so a test can drive it. All times are in seconds.
#pragma once

#include <algorithm>
#include <cmath>

namespace pyllama {

class ThreadPolicy {
public:
    explicit ThreadPolicy(int most) : most(most), threads(most) {}

    int count() const { return threads; }

    // Starts with no more threads than there are free cores. The first computation may be a long
    // prompt, and to learn from the waiting only after it would be costly.
    void start(double now, int free_cores) {
        threads = std::clamp(free_cores, 1, most);
        next_look = now + SHORTEST_DELAY;
    }

    // During the `elapsed` seconds before `now`, the threads were given a core `turns` times, and
    // spent a total of `waited` seconds waiting for one.
    void saw_waiting(double now, double elapsed, double waited, double turns) {
        waited -= turns * WAKE_UP;
        excess = std::max(0.0, excess + waited - TOLERATED_SHARE * elapsed);
        if (excess < TOLERATED_BURST || threads == 1) return;
        threads = std::max(1, threads - std::max(1, int(std::lround(waited / elapsed))));
        // Cores can look free and not be, as under a container's quota. So each rise in the count
        // that soon leads to waiting delays the next attempt further.
        const bool rise_failed = now - elapsed - risen_at < PROBATION;
        delay = rise_failed ? std::min(2 * delay, LONGEST_DELAY) : SHORTEST_DELAY;
        next_look = now + delay;
        excess = 0;
    }

    // The system refused to start more than `possible` threads.
    void saw_refusal(double now, int possible) {
        threads = possible;
        next_look = now + LONGEST_DELAY;
    }

    bool wants_free_cores(double now) const { return threads < most && now >= next_look; }

    // On average, other processes have lately left `cores` free. That includes the cores that our
    // own threads ran on.
    void saw_free_cores(double now, double cores) {
        next_look = now + SHORTEST_DELAY;
        const int fitting = std::min(most, int(cores + TOLERATED_SHARE));
        if (fitting <= threads) return;
        threads = fitting;
        risen_at = now;
        excess = 0;
    }

private:
    // How long a thread that has slept waits even for an idle core.
    static constexpr double WAKE_UP = 3e-6;
    // The share of the time that may go to waiting. A thread that shares its core waits for 0.5.
    static constexpr double TOLERATED_SHARE = 0.25;
    static constexpr double TOLERATED_BURST = 0.015;  // the `excess` at which the count drops
    static constexpr double PROBATION = 0.5;  // waiting this soon after a rise means that it failed
    // The time between looks at the free cores. The kernel counts idle time only in hundredths.
    static constexpr double SHORTEST_DELAY = 0.1;
    static constexpr double LONGEST_DELAY = 3.2;

    const int most;
    int threads;
    double excess = 0;  // waiting beyond the tolerated share; it shrinks while there is none
    double delay = SHORTEST_DELAY, next_look = 0, risen_at = -INFINITY;
};

}  // namespace pyllama
