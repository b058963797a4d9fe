// Back ends that are modules, which ggml chooses among and loads at run time (GGML_BACKEND_DL).
#pragma once

namespace pyllama {

// A function of the CPU back end that was chosen, or of a library that it needs. Null if absent.
void * find_in_cpu_backend(const char * name);
// The same, but it throws if there is none.
void * cpu_backend_function(const char * name);

}  // namespace pyllama
