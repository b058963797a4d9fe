// Copies named tensors out of llama.cpp's graphs, for core/context/watch.py.
//
// ggml asks its evaluation callback about each node, and stops after those that are wanted, before
// their memory is used again. An operation of the context goes like this:
//
//     watch.begin();               // asks Python whether anyone is watching
//     watch.record(...);           // around each graph; `visit` is called for its nodes
//     watch.deliver();             // once all has been computed; it throws if Python raises
#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "pyllama.h"
#include "versions.h"

namespace pyllama {

class Watch {
public:
    explicit Watch(pyllama_context & visible) : visible(visible) {}

    void begin();
    // While this is true, each call to llama.cpp must be one micro-batch, in the caller's order.
    bool active() const { return version != 0; }
    // Runs `compute`, which is the graph of these entries.
    template <class Compute> void record(const Entry * entries, size_t count, Compute compute) {
        struct OnReturn {
            bool & recording;
            ~OnReturn() { recording = false; }
        } on_return{recording};
        if (active()) start_graph(entries, count);
        compute();
    }
    bool is_recording() const { return recording; }
    // ggml's callback. With `ask`, it returns whether the node is wanted. Without, it copies it.
    bool visit(const ggml_tensor * node, bool ask);
    void deliver();

private:
    struct Copy {
        std::string name;
        ggml_type type;
        std::array<long long, GGML_MAX_DIMS> shape, strides;  // the innermost axis is first
        int n_tokens, n_outputs;                              // of its graph
        std::vector<char> bytes;
    };

    void start_graph(const Entry * entries, size_t count);
    void copy_input_rows(const Entry * entries, size_t count);
    bool wants(const std::string & name);

    pyllama_context & visible;
    long version = 0;  // changes when the watchers do, and is 0 if there are none
    std::unordered_map<std::string, bool> wanted;  // their answers so far
    std::vector<Copy> copies;
    bool recording = false;
    size_t graph_start = 0;  // the first of `copies` that is from the graph under way
    int n_tokens = 0, n_outputs = 0;
};

}  // namespace pyllama
