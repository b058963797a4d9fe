// The OpenMP runtime that ggml computes with, if it has one. Each thread that computes has its own
// *team*: itself, and the workers that OpenMP starts for it and then keeps.
#pragma once

namespace pyllama::openmp {

// Looks the runtime up again. Call it after loading a CPU back end, and before anything computes.
void find_runtime();

bool used_by_ggml();
bool in_parallel_region();

// Calls `function`, which must not throw, on each of the `size` threads that ggml would compute
// with for the calling thread. If ggml has no OpenMP, that is the calling thread alone.
void run_on_team(int size, void (*function)(void *), void * data);

// OpenMP ends the process if the system refuses it a thread, as a container's limit on processes
// does. So this first tries to start the threads that a team of `size` lacks, and returns the size
// that is safe to ask for.
int possible_team(int size);
void require_team(int size);  // throws if a team of that size is not possible

// Ends the calling thread's team of workers; its next computation starts a new one. GNU
// OpenMP stops spinning at barriers once it has more threads than there are CPUs, idle ones
// included, so one idle team slows every other by about a tenth.
void release_team();

}  // namespace pyllama::openmp
