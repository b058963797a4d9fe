#include "guard/guard.h"

#include "context/watch.h"

#include <algorithm>
#include <utility>

namespace pyllama {
namespace {

bool starts_with(std::string_view text, std::string_view start) {
    return text.substr(0, start.size()) == start;
}

// The name that the model's code gave to a node that has values, or else "". ggml names the others
// by itself, as in "node_12" and "Qcur-0 (permuted)".
std::string name_of(const ggml_tensor * node) {
    // A graph has branches for tokens and for embeddings, of which only one is computed.
    const bool computed = node->flags & GGML_TENSOR_FLAG_COMPUTE;
    const bool readable =
        node->type == GGML_TYPE_F32 || node->type == GGML_TYPE_F16 || node->type == GGML_TYPE_I32;
    if (!computed || !readable || ggml_is_empty(node)) return "";
    const std::string_view name = node->name;
    if (!starts_with(name, "node_")) return name.find(" (") == name.npos ? std::string(name) : "";
    // A norm with its weight is "norm_w-3", but adding the bias has no name. In BERT that sum is
    // the layer's output, so we call it "norm_wb-3".
    const std::string_view source = node->op == GGML_OP_ADD ? node->src[0]->name : "";
    return starts_with(source, "norm_w-") ? concat("norm_wb", source.substr(6)) : "";
}

// Calls a method of Python's `Watchers`, and returns its result, or 0 if it raised.
template <class... Args> long ask_python(uintptr_t watchers, const char * method, Args... args) {
    long answer = 0;
    Call::current()->with_python([&] {
        PyObject * result = PyObject_CallMethod((PyObject *) watchers, method, args...);
        if (result) answer = PyLong_AsLong(result);
        Py_XDECREF(result);
        return result != nullptr;
    });
    return answer;
}

}  // namespace

void Watch::begin() {
    copies.clear();
    if (!visible.watchers) return;
    const long current = ask_python(visible.watchers, "version", "");
    if (std::exchange(version, current) != current) wanted.clear();
    if (current < 0) version = visible.watchers = 0;
}

void Watch::start_graph(const Entry * entries, size_t count) {
    n_tokens = count;
    n_outputs = std::count_if(entries, entries + count, [](auto & each) { return each.output; });
    graph_start = copies.size();
    recording = true;
}

bool Watch::wants(const std::string & name) {
    if (name.empty()) return false;
    const auto [entry, is_new] = wanted.try_emplace(name);
    if (is_new) entry->second = ask_python(visible.watchers, "wants", "s", name.c_str());
    return entry->second;
}

bool Watch::visit(const ggml_tensor * node, bool ask) {
    std::string name = name_of(node);
    if (ask) return wants(name);
    // A name may pass from node to node, as "Qcur-0" does through RoPE. The last has the result.
    const auto same = [&](const Copy & each) { return each.name == name; };
    copies.erase(std::remove_if(copies.begin() + graph_start, copies.end(), same), copies.end());
    Copy copy{std::move(name), node->type, {}, {}, n_tokens, n_outputs,
              std::vector<char>(ggml_nbytes(node))};
    std::copy_n(node->ne, GGML_MAX_DIMS, copy.shape.begin());
    std::copy_n(node->nb, GGML_MAX_DIMS, copy.strides.begin());
    ggml_backend_tensor_get(node, copy.bytes.data(), 0, copy.bytes.size());
    copies.push_back(std::move(copy));
    return true;  // false would end the graph here, and report success
}

void Watch::deliver() {
    if (copies.empty()) return;
    std::vector<Copy> all = std::exchange(copies, {});
    Call::current()->with_python([&] {
        for (Copy & each : all) {
            const std::vector<char> bytes = std::move(each.bytes);
            const auto & ne = each.shape, & nb = each.strides;
            PyObject * result = PyObject_CallMethod(
                (PyObject *) visible.watchers, "add", "sNs(LLLL)(LLLL)ii", each.name.c_str(),
                PyBytes_FromStringAndSize(bytes.data(), bytes.size()), ggml_type_name(each.type),
                ne[3], ne[2], ne[1], ne[0], nb[3], nb[2], nb[1], nb[0], each.n_tokens,
                each.n_outputs);
            if (!result) return false;
            Py_DECREF(result);
        }
        return true;
    });
}

}  // namespace pyllama
