// The OpenMP runtime that ggml computes with, if it has one.
#pragma once

namespace pyllama::openmp {

bool in_parallel_region();

// Ends the calling thread's team of workers; its next computation starts a new one.
void dismiss_team();

}  // namespace pyllama::openmp
