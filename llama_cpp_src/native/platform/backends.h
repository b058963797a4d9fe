// Finds functions of ggml's CPU back end. With GGML_BACKEND_DL, that back end is a module which
// ggml chooses and loads at run time, so nothing can link to it.
#pragma once

namespace pyllama {

// Looks in the CPU back end and in the libraries that it depends on. Returns null if not found.
void * find_in_cpu_backend(const char * name);
// The same, but it throws if there is none.
void * cpu_backend_function(const char * name);

}  // namespace pyllama
