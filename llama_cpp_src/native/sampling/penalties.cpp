#include "sampling/penalties.h"

namespace pyllama {

void OutputPenalties::accept(llama_token token) {
    if (is_token(token) && counts[token]++ == 0) distinct.push_back(token);
}

void OutputPenalties::apply(llama_token_data_array & list) const {
    for (llama_token_data * each = list.data; each < list.data + list.size; each++) {
        if (has(each->id)) each->logit -= float(counts[each->id]) * frequency + presence;
    }
    list.sorted = false;
}

void OutputPenalties::reset() {
    for (const llama_token token : distinct) counts[token] = 0;
    distinct.clear();
}

namespace {

OutputPenalties & state_of(const llama_sampler * stage) {
    return *static_cast<OutputPenalties *>(stage->ctx);
}

llama_sampler_i interface = [] {
    llama_sampler_i calls{};
    calls.name = [](const llama_sampler *) { return "pyllama-output-penalties"; };
    calls.accept = [](llama_sampler * self, llama_token token) { state_of(self).accept(token); };
    calls.apply = [](llama_sampler * self, llama_token_data_array * list) {
        state_of(self).apply(*list);
    };
    calls.reset = [](llama_sampler * self) { state_of(self).reset(); };
    calls.clone = [](const llama_sampler * self) {
        return llama_sampler_init(self->iface, new OutputPenalties(state_of(self)));
    };
    calls.free = [](llama_sampler * self) { delete &state_of(self); };
    return calls;
}();

}  // namespace

llama_sampler * output_penalties_stage(int32_t n_vocab, float frequency, float presence) {
    return llama_sampler_init(&interface, new OutputPenalties(n_vocab, frequency, presence));
}

const OutputPenalties * output_penalties_in(llama_sampler * chain) {
    for (int index = 0; index < llama_sampler_chain_n(chain); index++) {
        const llama_sampler * stage = llama_sampler_chain_get(chain, index);
        if (stage->iface == &interface) return &state_of(stage);
    }
    return nullptr;
}

}  // namespace pyllama
