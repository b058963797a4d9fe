#include "platform/cpu_times.h"

#ifdef __linux__
#include <dirent.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <string>

#include "platform/openmp.h"

namespace pyllama::cpu_times {
namespace {

struct Totals {
    std::atomic<uint64_t> ran{0}, waited{0}, turns{0}, identity{0}, threads{0};
};

// The file is opened each time, because a descriptor would name the wrong thread after fork().
void add_own_times(void * data) {
    FILE * file = fopen("/proc/thread-self/schedstat", "re");
    if (!file) return;
    unsigned long long ran, waited, turns;
    if (fscanf(file, "%llu %llu %llu", &ran, &waited, &turns) == 3) {
        Totals & totals = *static_cast<Totals *>(data);
        const uint64_t id = syscall(SYS_gettid);
        totals.ran += ran;
        totals.waited += waited;
        totals.turns += turns;
        totals.identity += id * id;
        totals.threads++;
    }
    fclose(file);
}

std::string first_line(const std::string & path) {
    FILE * file = fopen(path.c_str(), "re");
    if (!file) return "";
    char line[128];
    const bool read = fgets(line, sizeof line, file);
    fclose(file);
    return read ? line : "";
}

int runnable_threads() {
    int count = 0;
    sscanf(first_line("/proc/loadavg").c_str(), "%*s %*s %*s %d", &count);
    return count;
}

int own_runnable_threads() {
    const std::string folder = "/proc/self/task/";
    DIR * tasks = opendir(folder.c_str());
    if (!tasks) return 1;
    int count = 0;
    while (const dirent * task = readdir(tasks)) {
        if (task->d_name[0] == '.') continue;
        count += first_line(folder + task->d_name + "/stat").find(") R ") != std::string::npos;
    }
    closedir(tasks);
    return count;
}

}  // namespace

std::optional<Team> team(int size) {
    Totals totals;
    openmp::run_on_team(size, add_own_times, &totals);
    if (!totals.threads) return {};
    // Without OpenMP the workers end with each graph, and the calling thread stands for them.
    const double ran = 1e-9 * totals.ran * size / totals.threads;
    return Team{ran, 1e-9 * totals.waited, double(totals.turns), totals.identity};
}

int cores_left(int wanted) {
    const int cores = sysconf(_SC_NPROCESSORS_ONLN);
    int left = 0;
    // Take the best of a few looks, since most of what other processes run is very brief.
    for (int look = 0; look < 4; look++) {
        if (look) usleep(500);
        const int all = runnable_threads();
        // This process's own threads do not count, as they may be idle workers that still spin, or
        // be about to wait for us. Counting them is slow, so it is done only if cores seem scarce.
        const int own = cores - all + 1 < wanted ? own_runnable_threads() : 1;
        left = std::max(left, cores - all + own);
        if (left >= wanted) return wanted;
    }
    return left;
}

double spare() {
    cpu_set_t allowed;
    const bool masked = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    FILE * file = fopen("/proc/stat", "re");
    if (!file) return 0;
    unsigned long long ticks = 0, nice, idle, blocked;
    char line[512];
    for (int cpu; fgets(line, sizeof line, file);) {
        if (line[3] == ' ') continue;  // the total of all cores
        if (sscanf(line, "cpu%d %*u %llu %*u %llu %llu", &cpu, &nice, &idle, &blocked) != 4) break;
        if (!masked || CPU_ISSET(cpu, &allowed)) ticks += nice + idle + blocked;
    }
    fclose(file);
    return double(ticks) / sysconf(_SC_CLK_TCK);
}

}  // namespace pyllama::cpu_times
#else
namespace pyllama::cpu_times {

std::optional<Team> team(int) { return {}; }
double spare() { return 0; }
int cores_left(int wanted) { return wanted; }

}  // namespace pyllama::cpu_times
#endif
