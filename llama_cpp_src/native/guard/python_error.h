// How our own C++ raises a Python exception: it throws, and the guard translates.
#pragma once

#include <sstream>
#include <stdexcept>

namespace pyllama {

struct PythonError : std::runtime_error {
    const char * python_type;  // a name in `pyllama.errors` or `builtins`

    template <class... Parts>
    explicit PythonError(const char * python_type, const Parts &... parts)
        : std::runtime_error(join(parts...)), python_type(python_type) {}

private:
    template <class... Parts> static std::string join(const Parts &... parts) {
        std::ostringstream text;
        (text << ... << parts);
        return text.str();
    }
};

}  // namespace pyllama
