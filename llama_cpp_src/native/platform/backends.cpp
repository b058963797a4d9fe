#include "platform/backends.h"

#include <dlfcn.h>

#include "guard/python_error.h"
#include "platform/openmp.h"
#include "pyllama.h"

namespace pyllama {
namespace {

void * cpu_backend = RTLD_DEFAULT;  // the default finds a back end that is linked in the usual way

}  // namespace

void * find_in_cpu_backend(const char * name) { return dlsym(cpu_backend, name); }

void * cpu_backend_function(const char * name) {
    if (void * function = find_in_cpu_backend(name)) return function;
    throw PythonError("NativeError", "ggml's back end for this CPU lacks ", name);
}

}  // namespace pyllama

bool pyllama_load_backends(const char * folder) {
    // A generated ctypes module may have loaded them already. Loading them again would have ggml
    // list each device twice.
    if (!ggml_backend_reg_by_name("CPU")) ggml_backend_load_all_from_path(folder);
    // ggml does not tell which file it chose, but the registration lies in that file's memory.
    Dl_info chosen;
    const void * registration = ggml_backend_reg_by_name("CPU");
    if (!registration || !dladdr(registration, &chosen)) return false;
    pyllama::cpu_backend = dlopen(chosen.dli_fname, RTLD_NOW | RTLD_LOCAL);
    pyllama::openmp::find_runtime();
    return true;
}
