#pragma once

#include <pthread.h>

#include <mutex>

namespace pyllama {

// Contexts that compute at once have been seen to fail on CUDA and Vulkan. Recursive, because a
// signal handler may decode in the middle of a decode.
inline std::recursive_timed_mutex * gpu_lock = [] {
    // A child must not inherit the lock from a thread that it does not have.
    pthread_atfork(nullptr, nullptr, [] { gpu_lock = new std::recursive_timed_mutex; });
    return new std::recursive_timed_mutex;
}();

}  // namespace pyllama
