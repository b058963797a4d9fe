// Runs ThreadPolicy on a made-up machine, and prints its thread count for each token. The argument
// is the largest count. Each line of input stands for one token, and has four numbers: how many
// cores are free, how many look free, extra seconds of waiting, and how often a thread got a core.
#include "context/thread_policy.h"

#include <cstdio>
#include <cstdlib>

int main(int, char ** arguments) {
    pyllama::ThreadPolicy policy(atoi(arguments[1]));
    const double token = 0.04;
    double now = 0, free, apparently_free, extra_wait, turns;
    while (scanf("%lf %lf %lf %lf", &free, &apparently_free, &extra_wait, &turns) == 4) {
        if (policy.wants_free_cores(now)) policy.saw_free_cores(now, apparently_free);
        printf("%d\n", policy.count());
        now += token;
        const double sharing = std::max(0.0, policy.count() - free);
        policy.saw_waiting(now, token, sharing * token / 2 + extra_wait, turns);
    }
}
