#include "openmp.h"

#include <dlfcn.h>

#include "pyllama.h"

namespace pyllama::openmp {
namespace {

constexpr int PAUSE_SOFT = 1;

// Looked up, not linked: the runtime is whichever one ggml brought.
const auto in_parallel = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_in_parallel"));
const auto pause_all =
    reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
// LLVM's runtime survives fork() by itself, and its pause affects every thread.
const bool is_llvm = dlsym(RTLD_DEFAULT, "__kmpc_fork_call") != nullptr;

}  // namespace

bool in_parallel_region() { return in_parallel && in_parallel(); }

void dismiss_team() {
    if (pause_all && !is_llvm) pause_all(PAUSE_SOFT);
}

}  // namespace pyllama::openmp

void pyllama_dismiss_team(void) { pyllama::openmp::dismiss_team(); }
