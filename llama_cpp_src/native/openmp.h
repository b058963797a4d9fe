// The OpenMP runtime that ggml computes with, if it has one.
#pragma once

namespace pyllama::openmp {

bool in_parallel_region();

// Ends the calling thread's team of workers; its next computation starts a new one. GNU
// OpenMP stops spinning at barriers once it has more threads than there are CPUs, idle ones
// included, so one idle team slows every other by about a tenth.
void dismiss_team();

}  // namespace pyllama::openmp
