#include "speculation/costs.h"

#include <algorithm>
#include <cmath>

namespace pyllama {

Costs::Costs(const Model & model)
    : on_gpu(model.on_gpu),
      recurrent(llama_model_is_recurrent(model.raw) || llama_model_is_hybrid(model.raw)) {
    sparsity = 1; attention = 0;
}

double Costs::batch(size_t tokens, size_t length) const {
    return tokens == 1 ? 1 : 1.7 + 0.3 * ((tokens + 3) / 4 * 4 - 1);
}

std::vector<double> Costs::gains(const std::vector<double> & chances, size_t streams,
                                 size_t length) const {
    const double plain = batch(streams, length);
    std::vector<double> by_size{0};
    double all_right = 1, accepted = 0, replay = 0;
    for (const double chance : chances) {
        const size_t size = by_size.size();
        replay += all_right * (1 - chance) * batch(size, length);
        accepted += all_right *= chance;
        double cost = batch(streams + size, length) - plain;
        if (recurrent) cost += replay + 0.3;
        by_size.push_back(accepted * plain / streams - cost);
    }
    return by_size;
}

}  // namespace pyllama
