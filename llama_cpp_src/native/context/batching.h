// Cuts a batch into calls to llama.cpp.
//
// A *run* is a stretch of entries of one sequence. When all the runs of a call are equally long,
// llama.cpp lets each attend to its own sequence's cells alone. In any other call, the CPU's flash
// attention takes every query through the cells of all the call's sequences. So two calls can be
// cheaper than one, although each reads all the weights.
//
// Say that two streams with 1,000 tokens each add one token, and a new prompt adds 128. The runs
// are 1, 1 and 128 long. By `attention_cost`, the streams cost 6,000 in a call of their own, and
// the prompt 12,000, but all three in one call cost 190,000. A second call costs 17,000 on a model
// of 135 million parameters, so the batch is cut after the streams.
#pragma once

#include "context/cache.h"

namespace pyllama {

// How many of these entries the next call should take.
size_t next_call_size(const Cache & cache, bool on_gpu, const Entry * entries, size_t count);

}  // namespace pyllama
