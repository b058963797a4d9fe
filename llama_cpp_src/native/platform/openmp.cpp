#include "platform/openmp.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "guard/python_error.h"
#include "platform/backends.h"
#include "pyllama.h"

namespace pyllama::openmp {
namespace {

constexpr int PAUSE_SOFT = 1;  // omp_pause_soft

template <class Function> Function * find(const char * name) {
    return reinterpret_cast<Function *>(find_in_cpu_backend(name));
}

// The functions are looked up and not linked, so that the runtime is whichever one ggml brought.
struct Runtime {
    int (*in_parallel)() = find<int()>("omp_in_parallel");
    int (*pause_all)(int) = find<int(int)>("omp_pause_resource_all");
    // LLVM's runtime survives fork() by itself, and its pause affects every thread.
    bool is_llvm = find<void()>("__kmpc_fork_call") != nullptr;
    using Parallel = void(void (*)(void *), void *, unsigned, unsigned);
    Parallel * parallel = find<Parallel>("GOMP_parallel");  // LLVM's runtime has it too
} runtime;

thread_local int team_size = 1;  // the size of the team that this thread has, or is about to start

// Starts up to `count` threads, all alive at once, and ends them again. Returns how many started.
int startable_threads(int count) {
    std::vector<std::thread> started;
    started.reserve(count);
    std::mutex gate;
    try {
        std::lock_guard closed(gate);
        while (int(started.size()) < count) {
            started.emplace_back([&gate] { std::lock_guard passing(gate); });
        }
    } catch (const std::system_error &) {  // the system's limit has been reached
    }
    for (std::thread & thread : started) thread.join();
    return started.size();
}

}  // namespace

// Finding a runtime does not show that ggml uses it, since another library may have loaded it.
bool used_by_ggml() {
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    const auto features = reinterpret_cast<ggml_backend_get_features_t>(
        cpu ? ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features") : nullptr);
    for (auto * feature = features ? features(cpu) : nullptr; feature && feature->name; feature++) {
        if (!strcmp(feature->name, "OPENMP")) return true;
    }
    return false;
}

int possible_team(int size) {
    // Twice as many are tried, because other threads may take some before OpenMP does.
    if (const int lacking = size - team_size; lacking > 0 && used_by_ggml()) {
        const int started = startable_threads(2 * lacking);
        if (started < 2 * lacking) {
            size = team_size + started / 2;
            // The kernel counts a thread for a moment after it has been joined.
            if (started) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    }
    return team_size = size;
}

void require_team(int size) {
    if (const int possible = possible_team(size); possible < size) {
        throw PythonError("NativeError", "cannot compute with ", size, " threads, because the "
                          "system has room for only ", possible, "; raise its limit on processes "
                          "(ulimit -u, or the container's pids limit), or use fewer threads");
    }
}

void find_runtime() { runtime = Runtime(); }

void run_on_team(int size, void (*function)(void *), void * data) {
    if (size > 1 && runtime.parallel && used_by_ggml()) {
        return runtime.parallel(function, data, size, 0);
    }
    function(data);
}

bool in_parallel_region() { return runtime.in_parallel && runtime.in_parallel(); }

void release_team() {
    team_size = 1;
    if (runtime.pause_all && !runtime.is_llvm) runtime.pause_all(PAUSE_SOFT);
}

}  // namespace pyllama::openmp

void pyllama_release_team(void) { pyllama::openmp::release_team(); }
