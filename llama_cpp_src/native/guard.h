// The guard. CFFI brackets every C call with Py_BEGIN/END_ALLOW_THREADS; redefining those two
// turns C++ exceptions and GGML_ASSERT into Python exceptions, with no code per function.
#pragma once

#include <Python.h>

#include <exception>
#include <functional>
#include <string>

namespace pyllama {

// One call from Python, during which the GIL is released. A callback may nest another in it.
class Call {
public:
    Call();
    Call(const Call &) = delete;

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

    // Whether long work should end: Ctrl-C, or the interpreter's exit. Cheap enough for any loop.
    bool interrupted();

    void note_complaint(const std::string & line);
    std::string last_words() const;  // ": ..." with llama.cpp's errors during this call, or ""

    bool quiet = false;         // leave log lines for a later call, as a finalizer must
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
    const char * error_type = nullptr;
    std::string error_message, complaints;
    bool raised_in_python = false;
};

// Set on a thread of our own that catches exceptions for the call that it works for.
inline thread_local bool assertions_throw = false;

}  // namespace pyllama

#ifdef _CFFI_
// CFFI declares a local of this name only in the wrappers that have arrays to free.
static struct _cffi_freeme_s * const large_args_free = nullptr;

#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS { pyllama::Call pyllama_call; try {
#define Py_END_ALLOW_THREADS                                              \
    } catch (...) { pyllama_call.record_exception(); }                    \
    if (!pyllama_call.finish()) {                                         \
        if (large_args_free) _cffi_free_array_arguments(large_args_free); \
        return nullptr;                                                   \
    } }
#endif
