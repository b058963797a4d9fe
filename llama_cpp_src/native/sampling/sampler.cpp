#include "guard/guard.h"

#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "context/context.h"
#include "sampling/penalties.h"
#include "speculation/lookup.h"
#include "versions.h"

namespace pyllama {
namespace {

constexpr size_t MAX_SHORTLIST = 1024;    // past this, a shortlist saves nothing
constexpr size_t GRAMMAR_MARGIN = 32;     // spare candidates, as a grammar rejects some
constexpr int32_t MIROSTAT_SAMPLE = 100;  // how many tokens Mirostat 1 estimates from
// A logit this far below the best one has a probability under 1e-30.
constexpr float NEGLIGIBLE_GAP = 70;

bool better(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Fills `heap` with the `count` best finite logits, the worst of them at the front. It makes one
// pass, which skips each block that has nothing above that worst. Throws on NaN or +infinity. The
// tokens that `except` has counted are left out.
void best_logits(const float * logits, int32_t size, size_t count,
                 std::vector<llama_token_data> & heap, const OutputPenalties * except = nullptr) {
    constexpr int32_t BLOCK = 64;
    heap.clear();
    float threshold = -INFINITY;
    for (int32_t start = 0; start < size; start += BLOCK) {
        const int32_t stop = std::min(start + BLOCK, size);
        int above = 0;
        for (int32_t id = start; id < stop; id++) above |= !(logits[id] <= threshold);  // or NaN
        for (int32_t id = start; above && id < stop; id++) {
            if (logits[id] <= threshold) continue;
            if (!(logits[id] < INFINITY)) throw damaged_logits();
            if (except && except->has(id)) continue;
            if (heap.size() == count) {
                std::pop_heap(heap.begin(), heap.end(), better);
                heap.pop_back();
            }
            heap.push_back({id, logits[id], 0});
            std::push_heap(heap.begin(), heap.end(), better);
            if (heap.size() == count) threshold = heap.front().logit;
        }
    }
}

void all_logits(const float * logits, int32_t size, std::vector<llama_token_data> & candidates) {
    candidates.resize(size);
    int damaged = 0;
    for (int32_t id = 0; id < size; id++) {
        candidates[id] = {id, logits[id], 0};
        damaged |= !(logits[id] < INFINITY);
    }
    if (damaged) throw damaged_logits();
}

bool ruled_out(const llama_token_data & candidate) { return !(candidate.logit > -INFINITY); }

template <void (*apply)(llama_sampler *, llama_token_data_array *)> llama_sampler * own_stage() {
    static llama_sampler_i stage = [] {
        llama_sampler_i made{};
        made.name = [](const llama_sampler *) { return "pyllama"; };
        made.apply = apply;
        return made;
    }();
    return llama_sampler_init(&stage, nullptr);
}

// A stage that drops the candidates which earlier stages ruled out. If only such candidates are
// left, llama.cpp's own stages would compute NaN and pick one anyway.
void prune(llama_sampler *, llama_token_data_array * list) {
    list->size = std::remove_if(list->data, list->data + list->size, ruled_out) - list->data;
    if (list->size == 0) {
        throw PythonError("GrammarError", "no token is left to sample: the grammar, logit_bias, "
                          "ignore_eos and the logits together rule out all of them");
    }
}

// A stage to put before those that take the logarithm of each probability, where a single
// probability of zero would turn all the results to NaN.
void drop_negligible(llama_sampler *, llama_token_data_array * list) {
    llama_token_data * const end = list->data + list->size;
    const float threshold = std::min_element(list->data, end, better)->logit - NEGLIGIBLE_GAP;
    const auto negligible = [threshold](const auto & each) { return each.logit < threshold; };
    list->size = std::remove_if(list->data, end, negligible) - list->data;
}

// A stage to put after a temperature. If the best logit has overflowed, the draw would take the
// worst token.
void check_range(llama_sampler *, llama_token_data_array * list) {
    if (!std::isfinite(std::min_element(list->data, list->data + list->size, better)->logit)) {
        throw PythonError("ValueError", "the logits are too large to divide by this temperature");
    }
}

std::unique_ptr<Constraint> constraint_for(const Vocabulary & vocabulary,
                                           const pyllama_sampling & s) {
    if (s.n_program > 0) return gbnf_constraint(vocabulary, s.program, s.n_program);
    if (!s.lark) return nullptr;
    const std::vector<llama_token> trigger(s.trigger, s.trigger + s.n_trigger);
    for (const llama_token token : trigger) vocabulary.check(token);
    return triggered(lark_constraint(vocabulary, s.llguidance_library, s.lark, s.lark_subject),
                     trigger);
}

}  // namespace

Sampler::Sampler(const Model & model, const pyllama_sampling & s)
    : pyllama_sampler{},
      drafter(model),
      vocabulary(model.vocabulary),
      chain(llama_sampler_chain_init(llama_sampler_chain_default_params()), llama_sampler_free),
      history(s.prompt, s.prompt + s.n_prompt),
      prompt_length(history.size()),
      forced(model),
      alternatives(std::min(s.logprobs, vocabulary.size)) {
    raw = chain.get();
    // Each token gets one bias, because on a shortlist llama.cpp would skip a second one.
    std::map<llama_token, float> bias_of;
    for (const llama_token token : history) vocabulary.check(token);
    for (const llama_logit_bias & bias : std::vector(s.biases, s.biases + s.n_biases)) {
        vocabulary.check(bias.token);
        bias_of[bias.token] = bias.bias;
        if (bias.bias > 0) boosted.push_back(bias.token);
    }
    for (const llama_token token : versions::suppressed(vocabulary.vocab)) {
        bias_of[token] = -INFINITY;
    }
    if (s.ignore_eos) {
        for (const llama_token token : vocabulary.endings()) bias_of[token] = -INFINITY;
    }
    std::vector<llama_logit_bias> biases;
    for (const auto & [token, bias] : bias_of) {
        biases.push_back({token, bias});
        endings_biased |= vocabulary.ends_generation(token);
    }

    if (auto constraint = constraint_for(vocabulary, s)) {
        grammar_stage = add(constraint_stage(std::move(constraint)));
    }
    if (!biases.empty()) {
        add(llama_sampler_init_logit_bias(vocabulary.size, biases.size(), biases.data()));
    }
    const int32_t repeat_window = s.repeat_penalty == 1 ? 0 : s.penalty_last_n;
    if (repeat_window > 0) {
        history_stages.push_back(
            add(versions::penalties(vocabulary.size, repeat_window, s.repeat_penalty, 0, 0)));
    }
    if (s.frequency_penalty != 0 || s.presence_penalty != 0) {
        add(output_penalties_stage(vocabulary.size, s.frequency_penalty, s.presence_penalty));
    }
    if (s.dry_multiplier > 0) {
        history_stages.push_back(
            add(versions::dry(vocabulary.vocab, s.dry_multiplier, s.dry_base, s.dry_allowed_length,
                              s.dry_last_n, s.breakers, s.n_breakers)));
    }
    add(own_stage<prune>());
    add_selection(s);
    refill_penalties();

    // Top-k keeps k tokens. Each bias, and each token in the repeat penalty's window, can push one
    // of them down and so let one more in. `shortlist` deals with the output penalties. With the
    // other settings tested here, any token could matter, so there is no shortlist.
    const size_t kept = s.temperature == 0 ? 1 : s.mirostat || s.top_n_sigma > 0 ? 0 : s.top_k;
    if (kept > 0 && s.repeat_penalty >= 1 && s.dry_multiplier == 0) {
        shortlist_size = kept + biases.size() + repeat_window;
        if (shortlist_size > MAX_SHORTLIST) shortlist_size = 0;
    }
}

Sampler::Sampler(const Sampler & other)
    : pyllama_sampler{},
      drafter(other.drafter),
      vocabulary(other.vocabulary),
      chain(llama_sampler_clone(other.raw), llama_sampler_free),
      grammar_stage(other.grammar_stage),
      history_stages(other.history_stages),
      history(other.history),
      prompt_length(other.prompt_length),
      penalized_from(other.penalized_from),
      shortlist_size(other.shortlist_size),
      boosted(other.boosted),
      endings_biased(other.endings_biased),
      forced(other.forced),
      alternatives(other.alternatives) {
    raw = chain.get();
    refill_penalties();  // older versions of llama.cpp clone these stages without their counts
}

int Sampler::add(llama_sampler * stage) {
    llama_sampler_chain_add(raw, stage);
    return llama_sampler_chain_n(raw) - 1;
}

// The order is that of llama.cpp's own programs.
void Sampler::add_selection(const pyllama_sampling & s) {
    if (s.temperature == 0) {
        add(llama_sampler_init_greedy());
    } else if (s.mirostat) {
        add(llama_sampler_init_temp(s.temperature));
        add(own_stage<check_range>());
        add(own_stage<drop_negligible>());
        add(s.mirostat == 2 ? llama_sampler_init_mirostat_v2(s.seed, s.mirostat_tau, s.mirostat_eta)
                            : llama_sampler_init_mirostat(vocabulary.size, s.seed, s.mirostat_tau,
                                                          s.mirostat_eta, MIROSTAT_SAMPLE));
    } else {
        if (s.top_n_sigma > 0) {
            add(llama_sampler_init_top_n_sigma(s.top_n_sigma));
            add(own_stage<prune>());
        }
        if (s.top_k > 0) add(llama_sampler_init_top_k(s.top_k));
        if (s.typical_p < 1) {
            add(own_stage<drop_negligible>());
            add(llama_sampler_init_typical(s.typical_p, 1));
        }
        if (s.top_p < 1) add(llama_sampler_init_top_p(s.top_p, 1));
        if (s.min_p > 0) add(llama_sampler_init_min_p(s.min_p, 1));
        if (s.xtc_probability > 0) {
            add(llama_sampler_init_xtc(s.xtc_probability, s.xtc_threshold, 1, s.seed));
        }
        if (s.infill) add(llama_sampler_init_infill(vocabulary.vocab));
        add(llama_sampler_init_temp_ext(s.temperature, s.temperature_range,
                                        s.temperature_exponent));
        add(own_stage<check_range>());
        add(s.adaptive_target >= 0
                ? llama_sampler_init_adaptive_p(s.adaptive_target, s.adaptive_decay, s.seed)
                : llama_sampler_init_dist(s.seed));
    }
}

void Sampler::refill_penalties() {
    for (const int index : history_stages) {
        llama_sampler_reset(stage(index));
        for (size_t at = penalized_from; at < history.size(); at++) {
            llama_sampler_accept(stage(index), history[at]);
        }
    }
}

void Sampler::apply_grammar(Candidates & candidates) {
    llama_token_data_array list{candidates.data(), candidates.size(), -1, false};
    if (grammar_stage >= 0) llama_sampler_apply(stage(grammar_stage), &list);
}

// Where the constraint `ends_otherwise`, each forbidden token enters the draw as a token that ends
// generation, with its own logit. Masking it would instead share its probability among the tokens
// that are allowed. Returns whether it has filled in `candidates`.
bool Sampler::forbidden_as_endings(const float * logits, Candidates & candidates) {
    const std::vector<llama_token> & endings = vocabulary.endings();
    if (grammar_stage < 0 || endings.empty() || endings_biased) return false;
    if (!constraint_of(stage(grammar_stage)).ends_otherwise()) return false;
    const auto less_likely = [logits](auto a, auto b) { return logits[a] < logits[b]; };
    const llama_token ending = *std::max_element(endings.begin(), endings.end(), less_likely);
    all_logits(logits, vocabulary.size, candidates);
    apply_grammar(candidates);
    for (llama_token_data & each : candidates) {
        if (ruled_out(each)) each = {ending, logits[each.id], 0};
    }
    return true;
}

// Fills `candidates` with a shortlist that gives the same outcome as all tokens would. Returns
// false if it cannot, as when the grammar rejects too many of the best tokens.
bool Sampler::shortlist(const float * logits, Candidates & candidates) {
    if (shortlist_size == 0) return false;
    const size_t count = shortlist_size + (grammar_stage < 0 ? 0 : GRAMMAR_MARGIN);
    // The output penalties may lower a token by any amount, so the tokens that they count take none
    // of the `count` places. Such a token is added if it is as good as the worst on the list, or if
    // the penalties may raise it.
    const OutputPenalties * output = output_penalties_in(raw);
    best_logits(logits, vocabulary.size, count, candidates, output);
    const float worst = candidates.size() == count ? candidates.front().logit : -INFINITY;
    if (grammar_stage >= 0) {
        apply_grammar(candidates);
        const size_t rejected = std::count_if(candidates.begin(), candidates.end(), ruled_out);
        if (rejected > GRAMMAR_MARGIN) return false;
    }
    for (const llama_token token : boosted) candidates.push_back({token, logits[token], 0});
    if (output) {
        const float threshold = output->can_raise_a_logit() ? -INFINITY : worst;
        for (const llama_token token : output->tokens()) {
            if (logits[token] >= threshold) candidates.push_back({token, logits[token], 0});
        }
    }
    // Sort by id, so that ties are broken as they would be among all tokens.
    std::sort(candidates.begin(), candidates.end(), [](auto & a, auto & b) { return a.id < b.id; });
    const auto same = [](auto & a, auto & b) { return a.id == b.id; };
    candidates.erase(std::unique(candidates.begin(), candidates.end(), same), candidates.end());
    return true;
}

llama_token Sampler::sample(const float * logits) {
    thread_local Candidates candidates;
    if (!forbidden_as_endings(logits, candidates) && !shortlist(logits, candidates)) {
        all_logits(logits, vocabulary.size, candidates);
    }
    llama_token_data_array list{candidates.data(), candidates.size(), -1, false};
    llama_sampler_apply(raw, &list);
    if (list.selected < 0 || size_t(list.selected) >= list.size ||
        !std::isfinite(list.data[list.selected].logit)) {
        throw PythonError("NativeError", "sampling overflowed; use a higher temperature, or "
                          "smaller biases and penalties");
    }
    const llama_token token = list.data[list.selected].id;
    accept(token);
    return token;
}

void Sampler::accept(llama_token token) {
    vocabulary.check(token);
    const bool constrained = grammar_stage >= 0 && !constraint_of(stage(grammar_stage)).idle();
    // The constraint is the first stage, so if it refuses the token, no other stage has seen it.
    llama_sampler_accept(raw, token);
    history.push_back(token);
    if (constrained) forced.accept(token);
    drafter.accept(token);
}

std::vector<pyllama_guess> Sampler::forced_guesses() {
    if (grammar_stage < 0) return {};
    return forced.guesses(constraint_of(stage(grammar_stage)));
}

std::vector<llama_token> Sampler::draft(const DraftRequest & request) {
    drafter.set(Drafter::FORCED, forced_guesses());
    if (drafts == PYLLAMA_LOOKUP_DRAFTS) {
        drafter.set(Drafter::LOOKUP, look_up(request.text, request.last, request.room));
    }
    return drafter.choose(request);
}

void Sampler::offer(const pyllama_guess * guesses, size_t count) {
    for (size_t i = 0; i < count; i++) vocabulary.check(guesses[i].token);
    drafter.set(Drafter::OFFERED, {guesses, guesses + count});
}

void Sampler::report(const float * logits, llama_token token) {
    if (alternatives < 0) return;
    vocabulary.check(token);
    Candidates best;
    best_logits(logits, vocabulary.size, std::max(alternatives, 1), best);
    std::sort(best.begin(), best.end(), better);
    for (llama_token id = 0; best.size() < size_t(std::max(alternatives, 1)); id++) {
        if (logits[id] == -INFINITY) best.push_back({id, -INFINITY, 0});
    }
    const float highest = best[0].logit;
    double sum = 0;
    for (llama_token id = 0; id < vocabulary.size; id++) sum += std::exp(logits[id] - highest);
    const auto add = [&, log_sum = float(std::log(sum))](llama_token id) {
        reported.push_back({id, logits[id] - highest - log_sum});
    };
    add(token);
    for (int32_t rank = 0; rank < alternatives; rank++) add(best[rank].id);
    reports = reported.data();
    n_reports = reported.size();
}

void Sampler::clear_reports() {
    reported.clear();
    n_reports = 0;
}

void Sampler::forbid(float * logits) {
    if (grammar_stage < 0) return;
    Candidates candidates;
    all_logits(logits, vocabulary.size, candidates);
    apply_grammar(candidates);
    for (const llama_token_data & candidate : candidates) logits[candidate.id] = candidate.logit;
}

void Sampler::reset() {
    llama_sampler_reset(raw);
    forced.reset();
    history.resize(prompt_length);
    penalized_from = 0;
    history_known = true;
    refill_penalties();
}

}  // namespace pyllama

using namespace pyllama;

pyllama_sampler * pyllama_sampler_new(const pyllama_model * model, const pyllama_sampling * s) {
    return new Sampler(model_of(model), *s);
}

pyllama_sampler * pyllama_sampler_clone(const pyllama_sampler * sampler) {
    const Sampler & original = *static_cast<const Sampler *>(sampler);
    original.require_history();
    return new Sampler(original);
}

void pyllama_sampler_free(pyllama_sampler * sampler) {
    Call::current()->defers_logs = true;
    delete &sampler_of(sampler);
}

void pyllama_sampler_reset(pyllama_sampler * sampler) { sampler_of(sampler).reset(); }

void pyllama_sampler_accept(pyllama_sampler * sampler, llama_token token) {
    sampler_of(sampler).accept(token);
}

void pyllama_sampler_forbid(pyllama_sampler * sampler, float * logits) {
    sampler_of(sampler).forbid(logits);
}

void pyllama_sampler_report(pyllama_sampler * sampler, const float * logits, llama_token token) {
    sampler_of(sampler).clear_reports();
    sampler_of(sampler).report(logits, token);
}

size_t pyllama_sampler_forced(pyllama_sampler * sampler, llama_token * tokens, size_t room) {
    const std::vector<pyllama_guess> guesses = sampler_of(sampler).forced_guesses();
    const size_t count = std::min(room, guesses.size());
    for (size_t i = 0; i < count; i++) tokens[i] = guesses[i].token;
    return count;
}

void pyllama_query_offer(pyllama_sampler * sampler, const pyllama_guess * guesses, size_t count) {
    sampler_of(sampler).offer(guesses, count);
}

void pyllama_query_gains(pyllama_sampler * sampler, const pyllama_guess * guesses, size_t count,
                         size_t streams, size_t length, double * gains) {
    const std::vector<double> by_size =
        sampler_of(sampler).drafter.gains(Drafter::OFFERED, guesses, count, streams, length);
    std::copy(by_size.begin(), by_size.end(), gains);
}

void pyllama_sampler_raise(pyllama_sampler * sampler) {
    if (auto failure = std::exchange(sampler_of(sampler).failure, nullptr)) {
        std::rethrow_exception(failure);
    }
}

llama_token pyllama_sample(pyllama_sampler * sampler, pyllama_context * context, int64_t index) {
    const float * const logits = context_of(context).logits.row(index);
    const llama_token token = sampler_of(sampler).sample(logits);
    pyllama_sampler_report(sampler, logits, token);
    return token;
}

llama_token pyllama_sample_logits(pyllama_sampler * sampler, const float * logits) {
    return sampler_of(sampler).sample(logits);
}
