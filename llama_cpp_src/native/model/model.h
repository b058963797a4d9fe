// A loaded model, with the tables that are read from it once. Any thread may use it.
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

    std::string metadata(const char * key) const;  // its first 63 bytes, or "" if absent

    const std::unique_ptr<llama_model, void (*)(llama_model *)> weights;
    const Vocabulary vocabulary;
    const CutPoints cut_points;
    // This is read at load, because making a context with YaRN overwrites llama.cpp's own value.
    const int32_t trained_length;
    std::string override_lines;  // the text that `override_log` points to
    // It comes last so that it is freed first, since it refers to the weights.
    std::unique_ptr<Projector> own_projector;
};

inline const Model & model_of(const pyllama_model * visible) {
    return *static_cast<const Model *>(visible);
}

}  // namespace pyllama
