#include "guard/exit.h"

#include <pthread.h>

#include <list>
#include <mutex>

namespace pyllama {
namespace {

struct Registry {
    std::mutex lock;
    std::list<FreedAtExit *> objects;
};

Registry * registry = [] {
    // A forked child starts with an empty list. The objects that it inherits are the parent's to
    // free, and another thread may have been in the middle of using them.
    pthread_atfork(nullptr, nullptr, [] { registry = new Registry; });
    return new Registry;
}();

}  // namespace

FreedAtExit::FreedAtExit() {
    std::lock_guard hold(registry->lock);
    registry->objects.push_back(this);
}

FreedAtExit::~FreedAtExit() {
    std::lock_guard hold(registry->lock);
    registry->objects.remove(this);
}

void FreedAtExit::free_all() {
    while (!registry->objects.empty()) delete registry->objects.back();
}

}  // namespace pyllama
