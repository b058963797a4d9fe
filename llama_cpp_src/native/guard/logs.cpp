#include "guard/logs.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "declared.h"
#include "guard/guard.h"
#include "llama.h"
#ifdef PYLLAMA_HAS_mtmd_helper_log_set
#include "mtmd-helper.h"
#endif

namespace pyllama::logs {
namespace {

constexpr size_t MAX_WAITING_LINES = 10000;

struct Line {
    ggml_log_level level = GGML_LOG_LEVEL_INFO;
    std::string text;
};

PyObject * sink = nullptr;
// These two are never destroyed, because the libraries' static destructors may still log.
std::mutex & lock = *new std::mutex;
std::vector<Line> & waiting = *new std::vector<Line>;
std::atomic<bool> any_waiting{false}, muted{false};

void keep(Line line) {
    if (line.text.empty()) return;
    Call * call = Call::current();
    if (call && call->aborting) line.level = GGML_LOG_LEVEL_DEBUG;
    if (call && line.level == GGML_LOG_LEVEL_ERROR) call->note_error(line.text);
    if (call && call->override_log && line.text.find("metadata override") != line.text.npos) {
        *call->override_log += line.text + '\n';
    }
    std::lock_guard hold(lock);
    if (waiting.size() < MAX_WAITING_LINES) waiting.push_back(std::move(line));
    any_waiting = true;
}

void collect(ggml_log_level level, const char * fragment, void *) {
    if (Call * call = Call::current(); call && call->stops_at_log && call->interrupted()) {
        // llama.cpp will log the exception below, and that line must not throw again.
        call->stops_at_log = false;
        throw std::runtime_error("interrupted");
    }
    if (muted) return;
    thread_local Line partial;  // one for each thread, so that fragments do not interleave
    if (level != GGML_LOG_LEVEL_CONT) partial.level = level;
    for (; *fragment; fragment++) {
        if (*fragment == '\n') {
            keep({partial.level, std::exchange(partial.text, {})});
        } else {
            partial.text += *fragment;
        }
    }
}

}  // namespace

void install(PyObject * new_sink) {
    sink = new_sink;
    llama_log_set(collect, nullptr);
#ifdef PYLLAMA_HAS_mtmd_helper_log_set
    mtmd_helper_log_set(collect, nullptr);
#endif
    // A child must not inherit the lock from a thread that it does not have.
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
}

bool deliver() {
    if (!any_waiting.load(std::memory_order_relaxed) || muted) return true;
    std::vector<Line> lines;
    {
        std::lock_guard hold(lock);
        lines.swap(waiting);
        any_waiting = false;
    }
    for (const Line & line : lines) {
        PyObject * result = PyObject_CallFunction(sink, "iy", int(line.level), line.text.c_str());
        if (!result) return false;
        Py_DECREF(result);
    }
    return true;
}

void mute() { muted = true; }

}  // namespace pyllama::logs
