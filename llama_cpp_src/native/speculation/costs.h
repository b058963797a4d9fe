// The cost model: how much time a draft should save. Every source of guesses goes by it.
//
// Time is counted in *plain steps*: what the model takes for one token of one stream. Say that
// three guesses each have a chance of 0.9, and that a batch of four tokens takes 2.9 plain steps.
// The draft should have 0.9 + 0.81 + 0.729 = 2.44 tokens accepted, which each save a step, and it
// adds 1.9 steps. So it gains 0.54.
//
// The costs come from fixed facts about the model and the device, and never from a clock. A batch
// of another size rounds its sums differently. If drafts followed the clock, the same seed could
// give another text on each run.
#pragma once

#include <vector>

#include "model/model.h"

namespace pyllama {

class Costs {
public:
    explicit Costs(const Model & model);

    // The plain steps that a draft of each size should save, from 0 to that of `chances`. It would
    // follow `length` tokens, in a batch of this many `streams`. `chances[i]` is the chance that
    // guess i is right, if all before it are.
    std::vector<double> gains(const std::vector<double> & chances, size_t streams,
                              size_t length) const;

private:
    double batch(size_t tokens, size_t length) const;

    bool on_gpu, recurrent;
    double sparsity;   // of a mixture of experts: how many it has for each that a token uses
    double attention;  // the time to attend to one cell, where that for the weights is 1
};

}  // namespace pyllama
