#include "platform/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <utility>

#include "ggml-backend.h"

namespace pyllama::huge_pages {
namespace {

thread_local int wanted = 0;

#ifdef MADV_HUGEPAGE
constexpr uintptr_t HUGE_PAGE = 2 << 20;

// How ggml's private struct ggml_backend_buffer_type begins. llama.cpp's API never shows where the
// weights are, so we wrap the function that allocates them.
struct BufferType {
    const char * (*get_name)(ggml_backend_buffer_type_t);
    ggml_backend_buffer_t (*alloc_buffer)(ggml_backend_buffer_type_t, size_t);
};

decltype(BufferType::alloc_buffer) ggml_allocate = nullptr;

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    const ggml_backend_buffer_t buffer = ggml_allocate(type, size);
    if (!buffer || !wanted || size < 2 * HUGE_PAGE) return buffer;
    const auto base = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(buffer));
    const uintptr_t start = (base + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    const uintptr_t stop = (base + size) / HUGE_PAGE * HUGE_PAGE;
    madvise(reinterpret_cast<void *>(start), stop - start, MADV_HUGEPAGE);  // only a hint
    return buffer;
}
#endif

}  // namespace

void install() {
#ifdef MADV_HUGEPAGE
    BufferType & type = *reinterpret_cast<BufferType *>(ggml_backend_cpu_buffer_type());
    ggml_allocate = std::exchange(type.alloc_buffer, allocate);
#endif
}

Wanted::Wanted() { wanted++; }
Wanted::~Wanted() { wanted--; }

}  // namespace pyllama::huge_pages
