// A compute buffer takes no memory until a batch writes to it, so the kernel reports that memory as
// free. This counts the bytes that all contexts have yet to write to, so that the check whether a
// new context fits does not count on the same memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

namespace pyllama {

class ReservedMemory {
public:
    explicit ReservedMemory(size_t bytes) : whole(bytes), left(bytes) { total += bytes; }
    ReservedMemory(const ReservedMemory &) = delete;
    ~ReservedMemory() { total -= left; }

    // For a new buffer that has replaced the old.
    void renew(size_t bytes) {
        total += bytes - left;
        whole = left = bytes;
    }

    // A batch that fills half a micro-batch writes to about half the buffer, and so on.
    void used(size_t tokens, size_t n_ubatch) {
        const size_t unwritten = whole / n_ubatch * (n_ubatch - std::min(tokens, n_ubatch));
        if (unwritten >= left) return;
        total -= left - unwritten;
        left = unwritten;
    }

    static inline std::atomic<size_t> total{0};

private:
    size_t whole, left;
};

}  // namespace pyllama
