// Tells a context or a sampler about the raw calls that change it, as they happen. Its records are
// therefore right even inside a `pointer()` block, and a call that only reads costs nothing.
//
// Say that Python calls `lib.llama_memory_seq_rm(memory, 0, 6, -1)`. At compile time, the guard has
// found that function in WATCHED, and has put a RawCall into its wrapper. `begin` looks up which
// Lender watches `memory`, and calls its `before`. Once llama.cpp has returned, `end` calls its
// `after`, which can read the arguments and the result.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "llama.h"

namespace pyllama {

enum class Change {
    NONE, COMPUTE, REMOVE, CLEAR, COPY, SHIFT, DIVIDE, LOAD_ALL, LOAD_SEQUENCE, LOAD_SEQUENCE_FILE,
    SAVE_ALL, SAVE_SEQUENCE, SAVE_SEQUENCE_FILE, ADAPTERS, COMPUTATION, TRAIN, THREADS, PERF_RESET,
    ACCEPT, SAMPLE, RESET, OVERWRITE, ADD_STAGE, GET_STAGE, REMOVE_STAGE,
};

struct Watched {
    std::string_view function;
    Change change;
    int target = 0;  // the index of the argument that points to the changed object
};

inline constexpr Watched WATCHED[] = {
    {"llama_decode", Change::COMPUTE},
    {"llama_encode", Change::COMPUTE},
    {"llama_process", Change::COMPUTE},
    {"mtmd_helper_eval_chunks", Change::COMPUTE, 1},
    {"mtmd_helper_eval_chunk_single", Change::COMPUTE, 1},
    {"mtmd_helper_decode_image_chunk", Change::COMPUTE, 1},
    {"llama_memory_seq_rm", Change::REMOVE},
    {"llama_memory_clear", Change::CLEAR},
    {"llama_memory_seq_keep", Change::CLEAR},
    {"llama_memory_seq_cp", Change::COPY},
    {"llama_memory_seq_add", Change::SHIFT},
    {"llama_memory_seq_div", Change::DIVIDE},
    {"llama_state_set_data", Change::LOAD_ALL},
    {"llama_set_state_data", Change::LOAD_ALL},
    {"llama_state_load_file", Change::LOAD_ALL},
    {"llama_load_session_file", Change::LOAD_ALL},
    {"llama_state_seq_set_data", Change::LOAD_SEQUENCE},
    {"llama_state_seq_set_data_ext", Change::LOAD_SEQUENCE},
    {"llama_state_seq_load_file", Change::LOAD_SEQUENCE_FILE},
    {"llama_state_get_data", Change::SAVE_ALL},
    {"llama_copy_state_data", Change::SAVE_ALL},
    {"llama_state_save_file", Change::SAVE_ALL},
    {"llama_save_session_file", Change::SAVE_ALL},
    {"llama_state_seq_get_data", Change::SAVE_SEQUENCE},
    {"llama_state_seq_get_data_ext", Change::SAVE_SEQUENCE},
    {"llama_state_seq_save_file", Change::SAVE_SEQUENCE_FILE},
    {"llama_set_adapters_lora", Change::ADAPTERS},
    {"llama_set_adapter_cvec", Change::COMPUTATION},
    {"llama_set_causal_attn", Change::COMPUTATION},
    {"llama_opt_epoch", Change::TRAIN},
    {"llama_set_n_threads", Change::THREADS},
    {"llama_perf_context_reset", Change::PERF_RESET},
    {"llama_sampler_accept", Change::ACCEPT},
    {"llama_sampler_sample", Change::SAMPLE},
    {"llama_sampler_reset", Change::RESET},
    {"llama_sampler_copy", Change::OVERWRITE, 1},
    {"llama_sampler_chain_add", Change::ADD_STAGE},
    {"llama_sampler_chain_get", Change::GET_STAGE},
    {"llama_sampler_chain_remove", Change::REMOVE_STAGE},
};

// `wrapper` is the name of CFFI's wrapper, such as "_cffi_f_llama_decode".
constexpr Watched watched(std::string_view wrapper) {
    wrapper.remove_prefix(std::string_view("_cffi_f_").size());
    for (const Watched & each : WATCHED) {
        if (each.function == wrapper) return each;
    }
    return {"", Change::NONE};
}

// An argument or a result. Only the member that suits its C type is set.
struct RawValue {
    const void * pointer = nullptr;
    int64_t number = 0;
    const llama_batch * batch = nullptr;

    RawValue() = default;
    template <class T> RawValue(const T & value) {
        if constexpr (std::is_convertible_v<T, const void *>) pointer = value;
        if constexpr (std::is_integral_v<T>) number = value;
        if constexpr (std::is_same_v<T, llama_batch>) batch = &value;
    }
};

class Lender;

struct RawCall {
    using Arguments = std::array<RawValue, 5>;

    Watched what;
    Arguments arguments;
    RawValue result;
    Lender * lender = nullptr;

    void begin(const Watched &, const Arguments &);
    void end(RawValue returned);  // not reached if the call throws
};

// Stands in for a RawCall in the wrappers of all other functions. It is never called.
struct UnwatchedCall {
    void begin(const Watched &, const RawCall::Arguments &);
    void end(RawValue);
};

// An object that lends raw pointers, and is told of each watched call on one of them.
class Lender {
public:
    Lender() = default;
    Lender(const Lender &) = delete;

    virtual void before(const RawCall &) = 0;
    virtual void after(const RawCall &) = 0;

protected:
    ~Lender();
    void watch(const void * pointer);
    void unwatch(const void * pointer);

private:
    bool has_lent = false;
};

}  // namespace pyllama
