// How many threads to compute with, given what was measured. It reads no clock. Times are seconds.
#pragma once

#include <algorithm>
#include <cmath>

namespace pyllama {

// ggml's threads meet at a barrier after each operation, so while one waits for a core, all do.
class ThreadPolicy {
public:
    explicit ThreadPolicy(int most) : most(most), threads(most) {}

    int count() const { return threads; }

    // The first compute may be a long prompt, which is too costly a way to find out.
    void start(double now, int free_cores) {
        threads = std::clamp(free_cores, 1, most);
        next_look = now + SHORTEST_DELAY;
    }

    // In the `elapsed` before `now`, the threads got a core `turns` times, and `waited` in all.
    void saw_waiting(double now, double elapsed, double waited, double turns) {
        waited -= turns * WAKE_UP;
        excess = std::max(0.0, excess + waited - TOLERATED_SHARE * elapsed);
        if (excess < TOLERATED_BURST || threads == 1) return;
        threads = std::max(1, threads - std::max(1, int(std::lround(waited / elapsed))));
        // Cores can look free and not be, as under a quota, so each failed rise delays the next.
        const bool rise_failed = now - elapsed - risen_at < PROBATION;
        delay = rise_failed ? std::min(2 * delay, LONGEST_DELAY) : SHORTEST_DELAY;
        next_look = now + delay;
        excess = 0;
    }

    // The system has room for only this many threads.
    void saw_refusal(double now, int possible) {
        threads = possible;
        next_look = now + LONGEST_DELAY;
    }

    bool wants_free_cores(double now) const { return threads < most && now >= next_look; }

    // On average, others have lately left this many cores, those of these threads included.
    void saw_free_cores(double now, double cores) {
        next_look = now + SHORTEST_DELAY;
        const int fitting = std::min(most, int(cores + TOLERATED_SHARE));
        if (fitting <= threads) return;
        threads = fitting;
        risen_at = now;
        excess = 0;
    }

private:
    static constexpr double WAKE_UP = 3e-6;  // a thread that slept waits this long for an idle core
    static constexpr double TOLERATED_SHARE = 0.25;  // a thread that shares a core waits for 0.5
    static constexpr double TOLERATED_BURST = 0.015;
    static constexpr double PROBATION = 0.5;
    static constexpr double SHORTEST_DELAY = 0.1;  // the kernel counts idle time in hundredths
    static constexpr double LONGEST_DELAY = 3.2;

    const int most;
    int threads;
    double excess = 0;  // waiting beyond the tolerated share, which quiet time pays off
    double delay = SHORTEST_DELAY, next_look = 0, risen_at = -INFINITY;
};

}  // namespace pyllama
