#include "speculation/drafter.h"

#include <algorithm>

namespace pyllama {
namespace {

// A record starts as if this many misses had been expected, and had come.
constexpr double ASSUMED_MISSES = 0.5;
// With each guess, the weight of earlier ones is multiplied by this, since prose turns to code.
constexpr double DECAY = 0.99;
// Any text has short repeats, such as names, which end sooner than their chances say. The lookup
// is on unasked and must not slow such text down, so its draft has to promise this many steps.
constexpr double LEAST_GAIN_OF_LOOKUP = 1.5;

}  // namespace

void Drafter::set(Source source, std::vector<pyllama_guess> guesses) {
    records[source].guesses = std::move(guesses);
}

std::vector<double> Drafter::gains(Source source, const pyllama_guess * guesses, size_t count,
                                   size_t streams, size_t length) const {
    const Record & record = records[source];
    const double distrust =
        (record.misses + ASSUMED_MISSES) / (record.expected_misses + ASSUMED_MISSES);
    std::vector<double> chances(count);
    for (size_t i = 0; i < count; i++) {
        chances[i] = std::max(1 - distrust * (1 - guesses[i].chance), 0.0);
    }
    return costs.gains(chances, streams, length);
}

std::vector<llama_token> Drafter::choose(const DraftRequest & request) const {
    std::vector<llama_token> draft;
    double best = 0;
    for (const Source source : {FORCED, LOOKUP, OFFERED}) {
        const std::vector<pyllama_guess> & guesses = records[source].guesses;
        const size_t most = std::min(guesses.size(), request.room);
        size_t count = 0;
        while (count < most && !request.pauses(guesses[count].token)) count++;
        if (count == 0) continue;
        const std::vector<double> by_size =
            gains(source, guesses.data(), count, request.streams, request.text.size());
        const auto highest = std::max_element(by_size.begin(), by_size.end());
        if (*highest <= best || (source == LOOKUP && *highest < LEAST_GAIN_OF_LOOKUP)) continue;
        best = *highest;
        draft.resize(highest - by_size.begin());
        for (size_t i = 0; i < draft.size(); i++) draft[i] = guesses[i].token;
    }
    return draft;
}

void Drafter::accept(llama_token token) {
    for (auto & [guesses, misses, expected_misses] : records) {
        if (guesses.empty()) continue;
        const bool right = guesses.front().token == token;
        misses = misses * DECAY + !right;
        expected_misses = expected_misses * DECAY + (1 - guesses.front().chance);
        // The guesses after a wrong one continue another text.
        guesses.erase(guesses.begin(), right ? guesses.begin() + 1 : guesses.end());
    }
}

}  // namespace pyllama
