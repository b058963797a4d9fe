#pragma once

#include <memory>
#include <string>

#include "guard/exit.h"
#include "model/cut_points.h"
#include "model/projector.h"
#include "model/vocabulary.h"
#include "pyllama.h"

namespace pyllama {

struct Model : pyllama_model, FreedAtExit {
    Model(std::unique_ptr<llama_model, void (*)(llama_model *)> weights, bool on_gpu);

    std::string metadata(const char * key) const;  // its start, or "" if there is none

    const std::unique_ptr<llama_model, void (*)(llama_model *)> weights;
    const Vocabulary vocabulary;
    const CutPoints cut_points;
    const int32_t trained_length;  // as loaded: making a YaRN context overwrites llama.cpp's
    std::string override_lines;
    std::unique_ptr<Projector> own_projector;  // it reads the vocabulary, so it is freed first
};

inline const Model & model_of(const pyllama_model * head) {
    return *static_cast<const Model *>(head);
}

}  // namespace pyllama
