// The only code that touches a pyllama_flag's value. Python comes here too, through flag.cpp.
#pragma once

#include "pyllama.h"

namespace pyllama {

// A thread that finds the flag set also sees all that was written before it was set. A null flag
// is never set.
inline bool is_set(const pyllama_flag * flag) {
    return flag && __atomic_load_n(&flag->atomic_value, __ATOMIC_ACQUIRE);
}

inline void set_flag(pyllama_flag * flag, bool value) {
    __atomic_store_n(&flag->atomic_value, value, __ATOMIC_RELEASE);
}

}  // namespace pyllama
