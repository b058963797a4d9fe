#include "guard.h"

#include "checkpoint.h"

#include <atomic>

#include "pyllama.h"

namespace pyllama::checkpoint {
namespace {

std::atomic<PyObject *> visitor{nullptr};

}  // namespace

void pass() {
    PyObject * function = visitor.load(std::memory_order_acquire);
    Call * call = function ? Call::current() : nullptr;
    if (!call) return;
    call->with_python([&] {
        PyObject * result = PyObject_CallNoArgs(function);
        Py_XDECREF(result);
        return result != nullptr;
    });
}

}  // namespace pyllama::checkpoint

void pyllama_set_checkpoint(uintptr_t function) {
    pyllama::checkpoint::visitor = reinterpret_cast<PyObject *>(function);
}
