#include "guard/raw_calls.h"

#include <pthread.h>

#include <mutex>
#include <unordered_map>

namespace pyllama {
namespace {

// These two are never destroyed, because lenders are still being freed at exit.
auto & lenders = *new std::unordered_map<const void *, Lender *>;
std::mutex & lock = *[] {
    // A child must not inherit the lock from a thread that it does not have.
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
    return new std::mutex;
}();

}  // namespace

void RawCall::begin(const Watched & function, const Arguments & given) {
    what = function;
    arguments = given;
    {
        std::lock_guard hold(lock);
        const auto found = lenders.find(arguments[what.target].pointer);
        if (found == lenders.end()) return;
        lender = found->second;
    }
    lender->before(*this);
}

void RawCall::end(RawValue returned) {
    result = returned;
    if (lender) lender->after(*this);
}

Lender::~Lender() {
    if (!has_lent) return;
    std::lock_guard hold(lock);
    for (auto each = lenders.begin(); each != lenders.end();) {
        each = each->second == this ? lenders.erase(each) : std::next(each);
    }
}

void Lender::watch(const void * pointer) {
    std::lock_guard hold(lock);
    has_lent = true;
    if (pointer) lenders[pointer] = this;
}

void Lender::unwatch(const void * pointer) {
    std::lock_guard hold(lock);
    lenders.erase(pointer);
}

}  // namespace pyllama
