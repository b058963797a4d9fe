// The guard. CFFI brackets every C call with Py_BEGIN/END_ALLOW_THREADS; redefining those two
// turns C++ exceptions and GGML_ASSERT into Python exceptions, with no code per function.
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

    static Call * current();  // null on a thread that Python did not call in on

    void record_exception();  // inside a catch block
    bool finish();            // takes the GIL back; false if an exception is now set

    // Runs `body` with the GIL. It returns false having set an exception, which reaches the caller.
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

    // Whether long work should end: Ctrl-C, or the interpreter's exit. Cheap enough for any loop.
    bool interrupted();

    void note_error(const std::string & line);
    std::string logged_errors() const;  // ": ..." with llama.cpp's errors during this call, or ""

    std::string * override_log = nullptr;  // gets llama.cpp's lines about overridden metadata
    bool defers_logs = false;         // leave log lines for a later call, as a finalizer must
    bool aborting = false;      // llama.cpp will log the abort that we asked for as an error
    bool stops_at_log = false;  // for long work that has no callback but the log's
    // Frees what the call made, should Ctrl-C land while its log is delivered and lose the pointer.
    std::function<void()> undo;

private:
    friend void throw_assertion(const char *);
    void enter_python();
    void leave_python();
    void raise();

    Call * const outer;
    PyThreadState * thread_state;
    // The error that `finish` will raise, if `error_type` is set. It is not kept as a PythonError,
    // since making one allocates, and the error may be that memory has run out.
    const char * error_type = nullptr;
    std::string error_message;
    std::vector<PythonError::Strings> error_fields;
    std::string error_log;
    bool raised_in_python = false;
};

constexpr bool is_query(std::string_view wrapper) {
    return wrapper.find("pyllama_query_") != wrapper.npos;
}

// Set on a thread of our own that catches exceptions for the call that it works for.
inline thread_local bool assertions_throw = false;

}  // namespace pyllama

#ifdef _CFFI_
// CFFI declares a local of this name only in the wrappers that have arrays to free.
static struct _cffi_freeme_s * const large_args_free = nullptr;
// Likewise for the arguments and the result.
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
