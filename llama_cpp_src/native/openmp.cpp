#include "openmp.h"

#include <cstring>

#include "backends.h"
#include "pyllama.h"

namespace pyllama::openmp {
namespace {

constexpr int PAUSE_SOFT = 1;

template <class Function> Function * find(const char * name) {
    return reinterpret_cast<Function *>(find_in_cpu_backend(name));
}

// Looked up, not linked: the runtime is whichever one ggml brought.
struct Runtime {
    int (*in_parallel)() = find<int()>("omp_in_parallel");
    int (*pause_all)(int) = find<int(int)>("omp_pause_resource_all");
    // LLVM's runtime survives fork() by itself, and its pause affects every thread.
    bool is_llvm = find<void()>("__kmpc_fork_call") != nullptr;
    using Parallel = void(void (*)(void *), void *, unsigned, unsigned);
    Parallel * parallel = find<Parallel>("GOMP_parallel");  // LLVM's has it too
} runtime;

// The runtime may be another library's.
bool used_by_ggml() {
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    const auto features = reinterpret_cast<ggml_backend_get_features_t>(
        cpu ? ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features") : nullptr);
    for (auto * feature = features ? features(cpu) : nullptr; feature && feature->name; feature++) {
        if (!strcmp(feature->name, "OPENMP")) return true;
    }
    return false;
}

}  // namespace

void find_runtime() { runtime = Runtime(); }

void run_on_team(int size, void (*function)(void *), void * data) {
    if (size > 1 && runtime.parallel && used_by_ggml()) {
        return runtime.parallel(function, data, size, 0);
    }
    function(data);
}

bool in_parallel_region() { return runtime.in_parallel && runtime.in_parallel(); }

void release_team() {
    if (runtime.pause_all && !runtime.is_llvm) runtime.pause_all(PAUSE_SOFT);
}

}  // namespace pyllama::openmp

void pyllama_release_team(void) { pyllama::openmp::release_team(); }
