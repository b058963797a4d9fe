#include "speculation/costs.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace pyllama {
namespace {

// What a device takes for a batch of several tokens, where a single token takes 1.
struct Device {
    double per_batch, per_token;  // for the weights
    size_t tile;                  // a part of this many tokens takes as long as the whole
    // For attention: each token of a small batch, and each of one that fills a tile of QUERY_TILE.
    double per_query, per_tiled_query;
    double state_copy;  // copying a recurrent state to the host, in plain steps
};

// Measured on two cores of x86-64, with Q8_0 and Q4_K_M. More cores make a batch cheaper than this.
constexpr Device CPU{1.8, 0.27, 4, 0.7, 0.25, 0.3};
// A cautious estimate.
constexpr Device GPU{1.3, 0.06, 1, 0.06, 0.06, 3};
constexpr size_t QUERY_TILE = 64;

// A multiplication in attention takes as long as this many by a weight.
constexpr double ATTENTION_COST = 4;
// Starting a decode takes as long as multiplying by this many weights.
constexpr double OVERHEAD = 5e6;

}  // namespace

Costs::Costs(const Model & model)
    : on_gpu(model.on_gpu),
      recurrent(llama_model_is_recurrent(model.raw) || llama_model_is_hybrid(model.raw)) {
    const auto setting = [&](const char * name) {
        const std::string key = model.metadata("general.architecture") + name;
        return std::max(std::atof(model.metadata(key.c_str()).c_str()), 1.0);
    };
    sparsity = std::max(setting(".expert_count") / setting(".expert_used_count"), 1.0);
    double layers = llama_model_is_recurrent(model.raw) ? 0 : llama_model_n_layer(model.raw);
    // In such models about a quarter of the layers attend to the whole text.
    if (recurrent || llama_model_n_swa(model.raw) > 0) layers /= 4;
    const double weights = llama_model_n_params(model.raw) / sparsity + OVERHEAD;
    attention = ATTENTION_COST * 2 * layers * llama_model_n_embd(model.raw) / weights;
}

// The plain steps that a batch takes, if its tokens follow `length` others.
double Costs::batch(size_t tokens, size_t length) const {
    if (tokens == 1) return 1;
    const Device & device = on_gpu ? GPU : CPU;
    const size_t tile = std::min(device.tile, tokens), padded = (tokens + tile - 1) / tile * tile;
    // Each token chooses its own experts, so a batch reads more of them than one token does.
    const double experts = sparsity > 1 ? sparsity * (1 - std::pow(1 - 1 / sparsity, tokens)) : 1;
    const double weights = std::max(device.per_batch + device.per_token * padded, experts);
    const double per_query = tokens < QUERY_TILE ? device.per_query : device.per_tiled_query;
    const double cells = attention * length;
    return (weights + cells * std::max(tokens * per_query, 1.0)) / (1 + cells);
}

std::vector<double> Costs::gains(const std::vector<double> & chances, size_t streams,
                                 size_t length) const {
    // Streams share the cost of a step, so beside others an accepted token saves less. Its draft
    // costs no less, since llama.cpp may decode runs of different lengths apart.
    const double saved = std::min(batch(streams, length) / streams, 1.0);
    std::vector<double> by_size{0};
    double all_right = 1, accepted = 0, replay = 0;
    for (const double chance : chances) {
        const size_t size = by_size.size();
        // If this is the first wrong guess, a recurrent model decodes the tokens before it again.
        if (recurrent) replay += all_right * (1 - chance) * batch(size, length);
        all_right *= chance;
        accepted += all_right;
        const double copy = recurrent ? (on_gpu ? GPU : CPU).state_copy : 0;
        by_size.push_back(accepted * saved - (batch(size + 1, length) - 1) - copy - replay);
    }
    return by_size;
}

}  // namespace pyllama
