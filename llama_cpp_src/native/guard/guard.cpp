#include "guard/guard.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "guard/exit.h"
#include "guard/logs.h"
#include "platform/locks.h"
#include "platform/openmp.h"
#include "pyllama.h"

using namespace std::chrono;

namespace pyllama {
namespace {

// Checking for signals needs the GIL, and getting it from a busy thread takes 5 ms.
constexpr auto SIGNAL_INTERVAL = 100ms;
// How long exit waits for other threads' calls. A raw call may never reach a point where it stops.
constexpr auto EXIT_PATIENCE = 3s;
// No more of llama.cpp's log is added to an error message once it has this many bytes.
constexpr size_t MAX_ERROR_LOG = 1500;

thread_local Call * innermost = nullptr;
thread_local int in_flight_on_this_thread = 0;
std::atomic<int> in_flight{0};  // how many calls are running native code, on all threads
std::atomic<bool> exiting{false};
std::atomic<pthread_t> main_thread;  // exit sets it again while other threads are in calls
steady_clock::time_point next_signal_check;  // used only by the main thread
PyObject * find_error_type = nullptr;

bool on_main_thread() { return pthread_equal(pthread_self(), main_thread); }
bool must_stop() { return exiting && !on_main_thread(); }

// Once exit has begun, any other thread sleeps here for good. If it asked for the GIL instead,
// CPython would end it by unwinding its stack, which crashes in C++.
void stop_here_at_exit() {
    if (!must_stop()) return;
    in_flight -= in_flight_on_this_thread;
    for (;;) pause();
}

void enter_native() {
    // The call is counted before `exiting` is read, so either exit sees the call and waits for it,
    // or the call sees exit and stops.
    in_flight_on_this_thread++;
    in_flight++;
    stop_here_at_exit();
}

void leave_native() {
    stop_here_at_exit();
    in_flight_on_this_thread--;
    in_flight--;
}

// These three return a new reference, or null with a Python exception set.
template <class ItemAt> PyObject * new_tuple(size_t size, ItemAt item_at) {
    PyObject * tuple = PyTuple_New(size);
    for (size_t i = 0; tuple && i < size; i++) {
        PyObject * item = item_at(i);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject * to_python(const std::string & text) {
    return PyUnicode_DecodeUTF8(text.data(), text.size(), "replace");
}

PyObject * to_python(const PythonError::Strings & texts) {
    return new_tuple(texts.size(), [&](size_t i) { return to_python(texts[i]); });
}

}  // namespace

// ggml's abort callback. If it returns, ggml aborts the process.
void throw_assertion(const char * message) {
    if (assertions_throw) throw std::runtime_error(message);
    if (!innermost || openmp::in_parallel_region()) {
        // No wrapper would catch an exception from here, so all that is left is to say why.
        fprintf(stderr, "%s\n", message);
        return;
    }
    // The error is recorded before it is thrown, because llama.cpp catches exceptions in places and
    // then returns as if all were well.
    innermost->error_type = "NativeError";
    innermost->error_message = message;
    throw std::runtime_error(message);
}

Call::Call(bool keeps_gil)
    : outer(innermost), thread_state(keeps_gil ? nullptr : PyEval_SaveThread()) {
    innermost = this;
    if (thread_state) enter_native();
}

Call::~Call() = default;

Call * Call::current() { return innermost; }

void Call::record_exception() {
    // If there is no exception object, CPython is ending this thread by unwinding it. To swallow
    // that would abort the process.
    if (!std::current_exception()) throw;
    error_type = "NativeError";
    try {
        throw;
    } catch (const PythonError & error) {
        error_type = error.python_type;
        error_message = error.what();
        error_fields = error.fields;
    } catch (const std::exception & error) {
        error_message = error.what() + logged_errors();
    } catch (...) {
        error_message = "unknown C++ exception" + logged_errors();
    }
}

bool Call::finish() {
    innermost = outer;
    if (thread_state) {
        leave_native();
        PyEval_RestoreThread(thread_state);
    }
    const bool python_failed = raised_in_python || (!defers_logs && !logs::deliver());
    if (!python_failed && !error_type) return true;
    if (undo) undo();
    if (!python_failed) raise();
    return false;
}

void Call::raise() {
    PyObject * type = PyObject_CallFunction(find_error_type, "s", error_type);
    if (!type) return;
    PyObject * arguments = new_tuple(1 + error_fields.size(), [&](size_t i) {
        return i == 0 ? to_python(error_message) : to_python(error_fields[i - 1]);
    });
    if (arguments) PyErr_SetObject(type, arguments);
    Py_XDECREF(arguments);
    Py_DECREF(type);
}

void Call::enter_python() {
    leave_native();  // Python may block for ever, so exit must not wait for it
    innermost = nullptr;
    PyEval_RestoreThread(thread_state);
}

void Call::leave_python() {
    thread_state = PyEval_SaveThread();
    innermost = this;
    enter_native();
}

bool Call::interrupted() {
    if (raised_in_python || must_stop()) return true;
    if (!on_main_thread() || steady_clock::now() < next_signal_check) return false;
    const bool carry_on = with_python([] { return PyErr_CheckSignals() == 0; });
    next_signal_check = steady_clock::now() + SIGNAL_INTERVAL;
    return !carry_on;
}

void Call::note_error(const std::string & line) {
    if (error_log.size() < MAX_ERROR_LOG) error_log += (error_log.empty() ? "" : "; ") + line;
}

std::string Call::logged_errors() const {
    return error_log.empty() ? "" : " (llama.cpp: " + error_log + ")";
}

}  // namespace pyllama

using namespace pyllama;

void pyllama_install_guard(uintptr_t error_type_finder, uintptr_t log_sink, uintptr_t main_ident) {
    find_error_type = reinterpret_cast<PyObject *>(error_type_finder);
    main_thread = (pthread_t) main_ident;
    Call::current()->with_python([&] {
        // These are never released, as calls still arrive while the interpreter tears down modules.
        Py_INCREF(find_error_type);
        Py_INCREF(reinterpret_cast<PyObject *>(log_sink));
        return true;
    });
    logs::install(reinterpret_cast<PyObject *>(log_sink));
    // The first use registers this lock with fork(). That must follow the log's lock, so that
    // fork() takes the two in the order that we do: the adapter list's first.
    adapter_list_lock();
    ggml_set_abort_callback(throw_assertion);
    pthread_atfork(nullptr, nullptr, [] {
        main_thread = pthread_self();
        in_flight = in_flight_on_this_thread;
    });
}

void pyllama_begin_exit(void) {
    main_thread = pthread_self();
    exiting = true;
    logs::mute();
    const auto deadline = steady_clock::now() + EXIT_PATIENCE;
    while (in_flight > in_flight_on_this_thread && steady_clock::now() < deadline) {
        std::this_thread::sleep_for(1ms);
    }
    // This runs after Python's finalizers. A call that did not stop might still use what is left.
    Py_AtExit([] {
        if (in_flight == 0) FreedAtExit::free_all();
    });
}
