#include "constraints/constraint.h"

namespace pyllama {
namespace {

class Triggered : public Constraint {
public:
    using Run = std::vector<llama_token>;

    Triggered(std::unique_ptr<Constraint> inner, Run trigger, Run latest = {})
        : inner(std::move(inner)), trigger(std::move(trigger)), latest(std::move(latest)) {}

    bool idle() const override { return latest != trigger; }
    bool ends_otherwise() override { return !idle() && inner->ends_otherwise(); }

    void mask(llama_token_data * candidates, size_t count) override {
        if (!idle()) inner->mask(candidates, count);
    }

    void accept(llama_token token) override {
        if (!idle()) return inner->accept(token);
        if (latest.size() == trigger.size()) latest.erase(latest.begin());
        latest.push_back(token);
    }

    void reset() override {
        inner->reset();
        latest.clear();
    }

    std::unique_ptr<Constraint> clone() const override {
        return std::make_unique<Triggered>(inner->clone(), trigger, latest);
    }

private:
    const std::unique_ptr<Constraint> inner;
    const Run trigger;
    Run latest;  // the last tokens; they stop changing once they equal the trigger
};

}  // namespace

std::unique_ptr<Constraint> triggered(std::unique_ptr<Constraint> inner,
                                      std::vector<llama_token> trigger) {
    if (trigger.empty()) return inner;
    return std::make_unique<Triggered>(std::move(inner), std::move(trigger));
}

Constraint & constraint_of(const llama_sampler * stage) {
    return *static_cast<Constraint *>(stage->ctx);
}

llama_sampler * constraint_stage(std::unique_ptr<Constraint> constraint) {
    static llama_sampler_i interface = [] {
        llama_sampler_i calls{};
        calls.name = [](const llama_sampler *) { return "pyllama-grammar"; };
        calls.apply = [](llama_sampler * self, llama_token_data_array * candidates) {
            constraint_of(self).mask(candidates->data, candidates->size);
        };
        calls.accept = [](llama_sampler * self, llama_token token) {
            constraint_of(self).accept(token);
        };
        calls.reset = [](llama_sampler * self) { constraint_of(self).reset(); };
        calls.clone = [](const llama_sampler * self) {
            return constraint_stage(constraint_of(self).clone());
        };
        calls.free = [](llama_sampler * self) { delete &constraint_of(self); };
        return calls;
    }();
    return llama_sampler_init(&interface, constraint.release());
}

}  // namespace pyllama
