#include "guard/guard.h"

#include "context/watch.h"

#include <algorithm>
#include <memory>
#include <optional>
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

// A new reference, or null with a Python exception set.
using Object = std::unique_ptr<PyObject, void (*)(PyObject *)>;
Object owned(PyObject * object) { return {object, Py_DecRef}; }

// Calls a method of Python's `Watchers` that returns a number. There is none if Python has raised.
template <class... Args>
std::optional<long> ask_python(uintptr_t watchers, const char * method, Args... args) {
    std::optional<long> answer;
    Call::current()->with_python([&] {
        const Object result = owned(PyObject_CallMethod((PyObject *) watchers, method, args...));
        if (result) answer = PyLong_AsLong(result.get());
        return bool(result);
    });
    return answer;
}

}  // namespace

void Watch::begin() {
    copies.clear();
    if (!visible.watchers) return;
    const long current = ask_python(visible.watchers, "version", "").value_or(0);
    if (std::exchange(version, current) != current) wanted.clear();
    if (current < 0) version = visible.watchers = 0;
}

void Watch::start_graph(const Entry * entries, size_t count) {
    n_tokens = count;
    n_outputs = std::count_if(entries, entries + count, [](auto & each) { return each.output; });
    graph_start = copies.size();
    recording = true;
    if (entries->media && wants("embd")) copy_input_rows(entries, count);
}

// For tokens, "embd" is the node that looks up their rows. Rows that are given are no node, so
// ggml would never offer them.
void Watch::copy_input_rows(const Entry * entries, size_t count) {
    const llama_model * model = llama_get_model(visible.raw);
    const long long n_embd = llama_model_n_embd(model), row_size = n_embd * sizeof(float);
    Copy copy{"embd", GGML_TYPE_F32, {n_embd, n_tokens, 1, 1}, {sizeof(float), row_size, 0, 0},
              n_tokens, n_outputs, {}};
    for (const Entry * entry = entries; entry < entries + count; entry++) {
        const size_t offset = size_t(entry->row) * llama_model_n_embd_inp(model);
        const char * row = reinterpret_cast<const char *>(entry->media->embeddings + offset);
        copy.bytes.insert(copy.bytes.end(), row, row + row_size);
    }
    copies.push_back(std::move(copy));
}

bool Watch::wants(const std::string & name) {
    if (name.empty()) return false;
    if (const auto known = wanted.find(name); known != wanted.end()) return known->second;
    const std::optional<long> answer = ask_python(visible.watchers, "wants", "s", name.c_str());
    return answer && (wanted[name] = *answer);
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

// Python sorts the copies, and says which lists to append to. The appending is done here, where no
// Ctrl-C can land between one watcher's tensors and the rest of the operation's outcome.
void Watch::deliver() {
    if (!visible.watchers) return;
    std::vector<Copy> all = std::exchange(copies, {});
    const bool delivered = Call::current()->with_python([&] {
        const Object list = owned(PyList_New(0));
        if (!list) return false;
        for (Copy & each : all) {
            const std::vector<char> bytes = std::move(each.bytes);
            const auto & ne = each.shape, & nb = each.strides;
            const Object item = owned(Py_BuildValue(
                "sNs(LLLL)(LLLL)ii", each.name.c_str(),
                PyBytes_FromStringAndSize(bytes.data(), bytes.size()), ggml_type_name(each.type),
                ne[3], ne[2], ne[1], ne[0], nb[3], nb[2], nb[1], nb[0], each.n_tokens,
                each.n_outputs));
            if (!item || PyList_Append(list.get(), item.get()) < 0) return false;
        }
        PyObject * watchers = (PyObject *) visible.watchers;
        const Object pairs = owned(PyObject_CallMethod(watchers, "sort", "O", list.get()));
        for (Py_ssize_t i = 0; pairs && i < PyList_Size(pairs.get()); i++) {
            PyObject * pair = PyList_GetItem(pairs.get(), i);
            if (PyList_Append(PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1)) < 0) return false;
        }
        return bool(pairs);
    });
    if (!delivered) throw PythonError("AbortedError", "interrupted");  // Python's own error wins
}

}  // namespace pyllama
