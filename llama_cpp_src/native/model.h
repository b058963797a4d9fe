#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "pyllama.h"
#include "vocabulary.h"

namespace pyllama {

struct Model : pyllama_model {
    Model(std::unique_ptr<llama_model, void (*)(llama_model *)> weights, bool on_gpu);

    std::string metadata(const char * key) const;  // its start, or "" if there is none

    const std::unique_ptr<llama_model, void (*)(llama_model *)> weights;
    const Vocabulary vocabulary;
    const int32_t trained_length;  // as loaded: making a YaRN context overwrites llama.cpp's
};

inline const Model & model_of(const pyllama_model * head) {
    return *static_cast<const Model *>(head);
}

// A llama_model is not quite read-only: it lists its adapters, and contexts read that list when
// they plan their graphs. Both happen under this lock. Python never runs while it is held, so a
// finalizer may take it.
std::mutex & adapter_list_lock();

}  // namespace pyllama
