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
    // What a child inherits is the parent's to free, and may be frozen in mid-call.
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
