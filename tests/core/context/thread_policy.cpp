// Runs the policy on a made-up machine. Each line of input is a token, and says how many cores are
// free, how many look free, and what other waiting and turns there are. Prints the count for each.
#include "context/thread_policy.h"

#include <cstdio>
#include <cstdlib>

int main(int, char ** arguments) {
    pyllama::ThreadPolicy policy(atoi(arguments[1]));
    const double token = 0.04;
    double now = 0, free, seen, noise, turns;
    while (scanf("%lf %lf %lf %lf", &free, &seen, &noise, &turns) == 4) {
        if (policy.wants_free_cores(now)) policy.saw_free_cores(now, seen);
        printf("%d\n", policy.count());
        now += token;
        const double sharing = std::max(0.0, policy.count() - free);
        policy.saw_waiting(now, token, sharing * token / 2 + noise, turns);
    }
}
