// The guard turns C++ exceptions and failed GGML_ASSERTs into Python exceptions.
//
// CFFI writes a wrapper for each C function, and brackets the call with two of Python's macros. The
// end of this file redefines them, so that no function needs code of its own. In outline:
//
//     Py_BEGIN_ALLOW_THREADS                     Call call; try {
//     result = gguf_get_key(x0, x1);       ->        result = gguf_get_key(x0, x1);
//     Py_END_ALLOW_THREADS                       } catch (...) { call.record_exception(); }
//                                                if (!call.finish()) return nullptr;
//
// Say that Python calls `lib.gguf_get_key(empty, 5)`. The Call releases the GIL. The assertion on
// the index fails, and ggml calls its abort callback, `throw_assertion`, which throws. The wrapper
// catches that and records it. `finish` takes the GIL back, hands llama.cpp's log lines to
// `logging`, and raises NativeError.
#pragma once

#include <Python.h>

#include <exception>
#include <functional>
#include <string>
#include <string_view>

#include "guard/python_error.h"
#include "guard/raw_calls.h"

namespace pyllama {

// One call from Python, during which the GIL is released. A callback may nest another in it.
class Call {
public:
    explicit Call(bool keeps_gil);
    Call(const Call &) = delete;
    ~Call();  // not inline, because CFFI's wrappers are compiled without optimisation

    // The innermost call on this thread. It is null on a worker thread, and while Python runs.
    static Call * current();

    void record_exception();  // must be called inside a catch block
    // Takes the GIL back. Returns false if a Python exception is now set.
    bool finish();

    // Runs `body` with the GIL. To fail, `body` sets a Python exception and returns false. That
    // exception is raised when the call finishes, and `body` is not run again meanwhile.
    template <class Body> bool with_python(Body body) {
        enter_python();
        raised_in_python = raised_in_python || !body();
        leave_python();
        return !raised_in_python;
    }

    template <class... Args> bool call_python(PyObject * function, Args... format_and_args) {
        return with_python([&] {
            PyObject * result = PyObject_CallFunction(function, format_and_args...);
            Py_XDECREF(result);
            return result != nullptr;
        });
    }

    // Whether long work should end, because of Ctrl-C or because the interpreter is exiting. It is
    // cheap enough for any loop.
    bool interrupted();

    void note_error(const std::string & line);
    // The errors that llama.cpp has logged during this call, as " (llama.cpp: ...)", or "".
    std::string logged_errors() const;

    // If set, llama.cpp's log lines about overridden metadata are appended to it.
    std::string * override_log = nullptr;
    // Leaves the log lines for a later call to deliver. A finalizer must not run logging handlers.
    bool defers_logs = false;
    // We have asked llama.cpp to abort. It logs that as an error, which we turn into a debug line.
    bool aborting = false;
    // Checks `interrupted` at each log line, for long work that has no other callback.
    bool stops_at_log = false;
    // Frees what the call made. It runs if the call ends in an exception after all, as when Ctrl-C
    // lands while the log is delivered, because Python then never gets the pointer.
    std::function<void()> undo;

private:
    friend void throw_assertion(const char *);
    void enter_python();
    void leave_python();
    void raise();

    Call * const outer;
    PyThreadState * thread_state;  // null if the call keeps the GIL
    // The error that `finish` will raise, if `error_type` is set. It is not kept as a PythonError,
    // since making one allocates, and the error may be that memory has run out.
    const char * error_type = nullptr;
    std::string error_message;
    std::vector<PythonError::Strings> error_fields;
    std::string error_log;
    bool raised_in_python = false;
};

// A function whose name has this prefix is so quick that it keeps the GIL.
constexpr bool is_query(std::string_view wrapper) {
    return wrapper.find("pyllama_query_") != wrapper.npos;
}

// Set on a helper thread of ours, which has no Call but passes exceptions on to its caller.
inline thread_local bool assertions_throw = false;

}  // namespace pyllama

#ifdef _CFFI_
// The macros use local variables of CFFI's wrappers: the arrays to free, the arguments and the
// result. A wrapper declares only those that it needs, and these globals stand in for the others.
static struct _cffi_freeme_s * const large_args_free = nullptr;
static const pyllama::RawValue x0, x1, x2, x3, x4, result;

#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS \
    { constexpr bool quick = pyllama::is_query(__func__); pyllama::Call pyllama_call(quick); try { \
    constexpr pyllama::Watched pyllama_watched = pyllama::watched(__func__);                      \
    constexpr bool pyllama_changes = pyllama_watched.change != pyllama::Change::NONE;             \
    std::conditional_t<pyllama_changes, pyllama::RawCall, pyllama::UnwatchedCall> pyllama_raw;    \
    if constexpr (pyllama_changes) pyllama_raw.begin(pyllama_watched, {x0, x1, x2, x3, x4});
#define Py_END_ALLOW_THREADS                                              \
    if constexpr (pyllama_changes) pyllama_raw.end(result);               \
    } catch (...) { pyllama_call.record_exception(); }                    \
    if (!pyllama_call.finish()) {                                         \
        if (large_args_free) _cffi_free_array_arguments(large_args_free); \
        return nullptr;                                                   \
    } }
#endif
