// The process-wide locks around llama.cpp. A forked child has only the thread that forked, so it
// must never inherit one of them from another thread, which would never release it.
#pragma once

#include <chrono>
#include <mutex>

namespace pyllama {

// Held while computing on a GPU, because contexts that compute at once have been seen to fail on
// CUDA and Vulkan. It is recursive, since a signal handler may decode in the middle of a decode.
extern std::recursive_timed_mutex * gpu_lock;

// A llama_model is not quite read-only: it lists its adapters, and contexts read that list when
// they plan their graphs. Both happen under this lock. Python never runs while it is held, so a
// finalizer may take it.
std::mutex & adapter_list_lock();

// Waits a moment for a timed lock, so that the caller can look for an abort between tries.
template <class Lock> bool try_lock_briefly(Lock & lock) {
#ifdef __SANITIZE_THREAD__
    // GCC's ThreadSanitizer does not see a lock that is taken with a deadline on the steady clock.
    using Clock = std::chrono::system_clock;
#else
    using Clock = std::chrono::steady_clock;
#endif
    return lock.try_lock_until(Clock::now() + std::chrono::milliseconds(20));
}

}  // namespace pyllama
