#include "context/loans.h"

#include <algorithm>
#include <string>

namespace pyllama {
namespace {

constexpr const char * CHANGED = "the context was edited through its raw pointer; decode again";
constexpr int32_t UNCHANGED = INT32_MAX;  // stands for the first changed position, if there is none

// llama.cpp saves and loads in three forms: all sequences, one in a buffer, or one in a file.
// Returns whether the call has one of these forms and covers `seq`.
bool covers(const RawCall & call, int32_t seq, Change all, Change one, Change one_in_file) {
    const Change change = call.what.change;
    if (change != one && change != one_in_file) return change == all;
    const int64_t target = call.arguments[change == one ? 3 : 2].number;
    return target < 0 || target == seq;
}

bool loads(const RawCall & call, int32_t seq) {
    return covers(call, seq, Change::LOAD_ALL, Change::LOAD_SEQUENCE, Change::LOAD_SEQUENCE_FILE);
}

bool saves(const RawCall & call, int32_t seq) {
    return covers(call, seq, Change::SAVE_ALL, Change::SAVE_SEQUENCE, Change::SAVE_SEQUENCE_FILE);
}

// Whether the call decodes a batch in which a token belongs both to `seq` and to another sequence.
bool shares_cells(const RawCall & call, int32_t seq) {
    const llama_batch * batch = call.arguments[1].batch;
    for (int32_t at = 0; batch && batch->n_seq_id && batch->seq_id && at < batch->n_tokens; at++) {
        const llama_seq_id * first = batch->seq_id[at], * last = first + batch->n_seq_id[at];
        if (last - first > 1 && std::find(first, last, seq) != last) return true;
    }
    return false;
}

}  // namespace

size_t ContextLoans::state_hash(int32_t seq) const {
    std::string state(llama_state_seq_get_size(cache.context, seq), 0);
    uint8_t * const bytes = reinterpret_cast<uint8_t *>(state.data());
    llama_state_seq_get_data(cache.context, bytes, state.size(), seq);
    return std::hash<std::string>()(state);
}

// Brings the record up to date, given that the cells before `changed_from` are as they were.
void ContextLoans::update_record(int32_t seq, int32_t changed_from) {
    Sequence & held = cache.sequences[seq];
    const llama_pos last = llama_memory_seq_pos_max(cache.memory, seq);
    const int32_t length = cache.length_in_memory(seq);
    if (length == held.cached && changed_from > last) return;
    std::vector<llama_token> known = held.replayable() ? held.tokens : held.known_prefix;
    const int32_t unchanged =
        changed_from > last ? length : cache.media.length(known, changed_from - 1);
    known.resize(std::min<size_t>(known.size(), std::min({unchanged, held.cached, length})));
    known.resize(cache.media.round_down(known.data(), known.size()));
    // A raw cut can leave a sliding window with too few cells, which then do not match the tokens.
    const llama_pos oldest = llama_memory_seq_pos_min(cache.memory, seq);
    const bool window_intact =
        cache.window == 0 || oldest <= 0 || oldest + cache.window - 1 <= last + 1;
    cache.forget_tokens(seq);
    if (window_intact && int32_t(known.size()) == length) {
        held.tokens = known;
        held.cached = length;
    } else {
        // The prefix stops at the first picture, which may be freed once no `tokens` have its id.
        held.known_prefix.assign(known.begin(), std::find_if(known.begin(), known.end(), is_media));
    }
    logits.forget(CHANGED);
}

// Makes the tokens known again if a raw call has loaded the state that was last saved from `seq`.
void ContextLoans::recognize_saved_state(int32_t seq) {
    Sequence & held = cache.sequences[seq];
    const auto saved = last_saves.find(seq);
    if (held.replayable() || saved == last_saves.end()) return;
    if (saved->second.hash != state_hash(seq)) return;
    held.tokens = saved->second.tokens;
    held.approximate_from = saved->second.approximate_from;
}

void ContextLoans::before(const RawCall & call) {
    hashes_before_load.assign(n_tracked, 0);
    for (int32_t seq = 0; seq < n_tracked; seq++) {
        if (loads(call, seq)) hashes_before_load[seq] = state_hash(seq);
        // Outside a loan, the caller is pyllama's own `Memory.save`, which has no use for the hash.
        const Sequence & held = cache.sequences[seq];
        if (open_loans > 0 && saves(call, seq) && held.replayable() &&
            std::none_of(held.tokens.begin(), held.tokens.end(), is_media)) {
            const auto first = held.tokens.begin();
            last_saves[seq] = {state_hash(seq), {first, first + held.cached},
                               held.approximate_from};
        }
    }
}

// The first position of the sequence whose cell the call has changed, moved or removed.
// The llama_memory_seq_ functions take (memory, seq, p0, p1, amount), or (memory, from, to, ...).
int32_t ContextLoans::first_change(const RawCall & call, int32_t seq) const {
    const auto argument = [&](int index) { return call.arguments[index].number; };
    const int64_t p0 = std::max<int64_t>(argument(2), 0), p1 = argument(3);
    const int32_t range_start = p1 < 0 || p0 < p1 ? p0 : UNCHANGED;
    const bool named = argument(1) == seq;
    switch (call.what.change) {
    case Change::COMPUTE: {  // a graph that was aborted or failed spoils every recurrent state
        const int64_t status = call.result.number;
        return cache.recurrent && (status == ABORTED || status < INVALID_BATCH) ? 0 : UNCHANGED;
    }
    case Change::REMOVE:
        return call.result.number && (named || argument(1) < 0) ? range_start : UNCHANGED;
    case Change::COPY:
        return argument(2) == seq && !named ? 0 : UNCHANGED;
    case Change::SHIFT:
    case Change::DIVIDE: {
        const bool valid = argument(1) >= 0 && argument(1) < n_tracked;
        const int64_t neutral_amount = call.what.change == Change::DIVIDE ? 1 : 0;
        if (!valid || argument(4) == neutral_amount) return UNCHANGED;
        const Sequence & moved = cache.sequences[argument(1)];
        if (range_start >= moved.cached) return UNCHANGED;
        // Moved cells may land among earlier ones, so the change counts from position 0. Shared
        // cells also move for every other sequence that has them.
        const bool moves_shared = range_start < moved.cached - moved.own_cells();
        return named || (moves_shared && !cache.sequences[seq].shared.empty()) ? 0 : UNCHANGED;
    }
    case Change::TRAIN:
        return 0;
    default:
        return loads(call, seq) && hashes_before_load[seq] != state_hash(seq) ? 0 : UNCHANGED;
    }
}

void ContextLoans::after(const RawCall & call) {
    const Change change = call.what.change;
    if (change == Change::THREADS) visible.raw_threads = llama_n_threads(cache.context);
    if (change == Change::ADAPTERS) visible.raw_adapters = true;
    if (change == Change::COMPUTATION || change == Change::TRAIN) visible.raw_computation = true;
    if (change == Change::PERF_RESET) work_explained = true;
    if (change == Change::COMPUTE || change == Change::TRAIN) {
        const int64_t status = call.result.number;
        work_explained = true;
        if (status != INVALID_BATCH && status != CACHE_FULL) logits.forget(CHANGED);
        if (status == DECODED) clear_pending_edit();
    }
    // All changes are found first, because updating one record alters what it says is shared.
    std::vector<int32_t> changed_from;
    for (int32_t seq = 0; seq < n_tracked; seq++) changed_from.push_back(first_change(call, seq));
    const int64_t source = call.arguments[1].number;
    const bool copies = change == Change::COPY && source != call.arguments[2].number;
    const bool deferred =
        change == Change::SHIFT || change == Change::DIVIDE || (copies && !cache.unified);
    for (int32_t seq = 0; seq < n_tracked; seq++) {
        update_record(seq, changed_from[seq]);
        if (loads(call, seq)) recognize_saved_state(seq);
        if (deferred && changed_from[seq] == 0) pending_seq = seq;
        const bool copied = copies && (seq == source || changed_from[seq] == 0);
        // The state of a whole context may have cells that several sequences share.
        const bool loaded = change == Change::LOAD_ALL && changed_from[seq] == 0 && n_tracked > 1;
        if (copied || loaded || shares_cells(call, seq)) cache.mark_shared(seq);
    }
}

void ContextLoans::resync(bool loan_begins) {
    open_loans = std::max(open_loans + (loan_begins ? 1 : -1), 0);
    watch(cache.context);
    watch(cache.memory);
    // A decode that we did not see shows in the counters, which are updated on synchronizing.
    llama_synchronize(cache.context);
    const llama_perf_context_data perf = llama_perf_context(cache.context);
    const double work = perf.t_eval_ms + perf.t_p_eval_ms + perf.n_eval + perf.n_p_eval;
    const bool unseen_decode = !work_explained && work > work_at_resync;
    work_at_resync = work;
    work_explained = false;
    if (unseen_decode) logits.forget(CHANGED);
    for (int32_t seq = 0; seq < n_tracked; seq++) {
        const bool resized = cache.length_in_memory(seq) != cache.sequences[seq].cached;
        if (resized || unseen_decode) update_record(seq, 0);
    }
}

}  // namespace pyllama
