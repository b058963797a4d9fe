// Every ggml_init takes one process-wide lock, so every decode that builds a graph does. fork()
// waits for it, or a child could inherit it from a thread that it does not have.

#include <pthread.h>

// Exported by ggml-base, but declared in a header that is not installed.
extern "C" void ggml_critical_section_start(void);
extern "C" void ggml_critical_section_end(void);

namespace {

// Registered first, so fork() takes it last: ggml takes none of our locks while it holds this one.
[[maybe_unused]] const int registered = pthread_atfork(
    ggml_critical_section_start, ggml_critical_section_end, ggml_critical_section_end);

}  // namespace
