// Python's access to a flag. Finalizers and signal handlers use it, so it runs no logging handlers.
#include "guard/guard.h"

#include "platform/flag.h"

using namespace pyllama;

bool pyllama_query_flag(const pyllama_flag * flag) {
    Call::current()->defers_logs = true;
    return is_set(flag);
}

void pyllama_query_set_flag(pyllama_flag * flag, bool value) {
    Call::current()->defers_logs = true;
    set_flag(flag, value);
}
