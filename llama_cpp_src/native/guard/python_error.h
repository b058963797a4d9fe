// How our own C++ raises a Python exception: it throws a PythonError, and the guard translates it.
//
//     throw PythonError("ValueError", "sequence ", seq, " does not exist");
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace pyllama {

template <class... Parts> std::string concat(const Parts &... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
}

struct PythonError : std::runtime_error {
    using Strings = std::vector<std::string>;

    template <class... Parts>
    explicit PythonError(const char * python_type, const Parts &... message)
        : std::runtime_error(concat(message...)), python_type(python_type) {}

    const char * python_type;  // a name in `pyllama.errors` or `builtins`
    // The arguments of the Python class that follow the message. Each becomes a tuple of strings.
    std::vector<Strings> fields;
};

// The three arguments are the fields of `pyllama.errors.ContextFullError`.
inline PythonError context_full(const std::string & problem, PythonError::Strings remedies,
                                PythonError::Strings arguments) {
    PythonError error("ContextFullError", problem);
    error.fields = {std::move(remedies), std::move(arguments)};
    return error;
}

}  // namespace pyllama
