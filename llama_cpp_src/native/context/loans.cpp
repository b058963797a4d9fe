// Keeping a context's records right while its raw pointer is in use. The cache is left as the raw
// calls made it: only the records change.
#include "guard/guard.h"

#include <utility>

#include "context/context.h"

namespace pyllama {
namespace {

constexpr const char * CHANGED = "the context was edited through its raw pointer; decode again";
constexpr int32_t NOWHERE = INT32_MAX;

// Whether the call is one of these three forms of saving or loading, and covers this sequence.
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

bool shares_cells(const RawCall & call, int32_t seq) {
    const llama_batch * batch = call.arguments[1].batch;
    for (int32_t at = 0; batch && batch->n_seq_id && batch->seq_id && at < batch->n_tokens; at++) {
        const llama_seq_id * first = batch->seq_id[at], * last = first + batch->n_seq_id[at];
        if (last - first > 1 && std::find(first, last, seq) != last) return true;
    }
    return false;
}

}  // namespace

size_t Context::state_hash(int32_t seq) {
    std::string state(llama_state_seq_get_size(raw, seq), 0);
    llama_state_seq_get_data(raw, reinterpret_cast<uint8_t *>(state.data()), state.size(), seq);
    return std::hash<std::string>()(state);
}

// Brings the record up to date, given that the cells before `changed_from` are as they were.
void Context::follow(int32_t seq, int32_t changed_from) {
    Sequence & held = sequences[seq];
    const llama_pos last = llama_memory_seq_pos_max(memory, seq);
    const int32_t length = cache_length(seq);
    if (length == held.cached && changed_from > last) return;
    std::vector<llama_token> known = held.replayable() ? held.tokens : held.known_prefix;
    const int32_t unchanged = changed_from > last ? length : media.length(known, changed_from - 1);
    known.resize(std::min<size_t>(known.size(), std::min({unchanged, held.cached, length})));
    known.resize(media.uncut(known.data(), known.size()));
    const llama_pos oldest = llama_memory_seq_pos_min(memory, seq);
    const bool has_window = window == 0 || oldest <= 0 || oldest + window - 1 <= last + 1;
    adopt_positions(seq);
    if (has_window && int32_t(known.size()) == length) {
        held.tokens = known;
        held.cached = length;
    } else {  // only `tokens` keeps a picture alive
        held.known_prefix.assign(known.begin(), std::find_if(known.begin(), known.end(), is_media));
    }
    forget_logits(CHANGED);
}

void Context::recognize_saved_state(int32_t seq) {
    const auto saved = last_raw_saves.find(seq);
    if (sequences[seq].replayable() || saved == last_raw_saves.end()) return;
    if (saved->second.hash != state_hash(seq)) return;
    sequences[seq].tokens = saved->second.tokens;
    sequences[seq].approximate_from = saved->second.approximate_from;
}

void Context::mark_shared(int32_t seq) {
    Sequence & held = sequences[seq];
    if (unified && held.own_cells() > 0) held.shared.push_back({blocks++, held.own_cells()});
}

void Context::before(const RawCall & call) {
    hashes_before_load.assign(sequences.size(), 0);
    for (int32_t seq = 0; has_sequences() && seq < n_sequences; seq++) {
        if (loads(call, seq)) hashes_before_load[seq] = state_hash(seq);
        // Outside a loan it is `Memory.save` that saves, and it need not pay for this.
        const Sequence & held = sequences[seq];
        if (open_loans > 0 && saves(call, seq) && held.replayable() &&
            std::none_of(held.tokens.begin(), held.tokens.end(), is_media)) {
            const auto first = held.tokens.begin();
            last_raw_saves[seq] = {state_hash(seq), {first, first + held.cached},
                                   held.approximate_from};
        }
    }
}

// The first position of the sequence whose cell the call has changed, moved or removed.
int32_t Context::first_change(const RawCall & call, int32_t seq) {
    const auto argument = [&](int index) { return call.arguments[index].number; };
    const auto start_of_range = [&](int index) -> int32_t {
        const int64_t start = std::max<int64_t>(argument(index), 0), stop = argument(index + 1);
        return stop < 0 || start < stop ? start : NOWHERE;
    };
    const bool named = argument(1) == seq;
    switch (call.what.change) {
    case Change::COMPUTE: {  // an interrupted graph spoils every recurrent state
        const int64_t status = call.result.number;
        return recurrent && (status == 2 || status < -1) ? 0 : NOWHERE;
    }
    case Change::REMOVE:
        return call.result.number && (named || argument(1) < 0) ? start_of_range(2) : NOWHERE;
    case Change::COPY:
        return argument(2) == seq && !named ? 0 : NOWHERE;
    case Change::SHIFT:
    case Change::DIVIDE: {
        const bool valid = argument(1) >= 0 && argument(1) < n_sequences;
        if (!valid || argument(4) == (call.what.change == Change::DIVIDE)) return NOWHERE;
        const int32_t start = start_of_range(2);
        const Sequence & moved = sequences[argument(1)];
        if (start >= moved.cached) return NOWHERE;
        // Cells may land among earlier ones, and shared ones move for all that have them.
        const bool moves_shared = start < moved.cached - moved.own_cells();
        return named || (moves_shared && !sequences[seq].shared.empty()) ? 0 : NOWHERE;
    }
    case Change::TRAIN:
        return 0;
    default:
        return loads(call, seq) && hashes_before_load[seq] != state_hash(seq) ? 0 : NOWHERE;
    }
}

void Context::after(const RawCall & call) {
    const Change change = call.what.change;
    if (change == Change::THREADS) raw_threads = llama_n_threads(raw);
    if (change == Change::ADAPTERS) raw_adapters = true;
    if (change == Change::COMPUTATION || change == Change::TRAIN) raw_computation = true;
    if (change == Change::PERF_RESET) work_explained = true;
    if (change == Change::COMPUTE || change == Change::TRAIN) {
        work_explained = true;
        if (call.result.number != -1 && call.result.number != 1) forget_logits(CHANGED);
        if (call.result.number == 0) put_off = -1;
    }
    if (!has_sequences()) return;
    std::vector<int32_t> changed_from;  // all first, as following one alters what it shares
    for (int32_t seq = 0; seq < n_sequences; seq++) changed_from.push_back(first_change(call, seq));
    const bool copies = change == Change::COPY && call.arguments[1].number != call.arguments[2].number;
    const bool moves = change == Change::SHIFT || change == Change::DIVIDE || (copies && !unified);
    for (int32_t seq = 0; seq < n_sequences; seq++) {
        follow(seq, changed_from[seq]);
        if (loads(call, seq)) recognize_saved_state(seq);
        if (moves && changed_from[seq] == 0) put_off = seq;
        const bool copied = copies && (seq == call.arguments[1].number || changed_from[seq] == 0);
        // A whole state may have cells that several sequences share.
        const bool loaded = change == Change::LOAD_ALL && changed_from[seq] == 0 && n_sequences > 1;
        if (copied || loaded || shares_cells(call, seq)) mark_shared(seq);
    }
}

// Does what a raw shift or copy left to the next decode, before the cache is read or written.
void Context::finish_raw_edits() {
    if (put_off < 0) return;
    if (!recurrent) return flush(std::exchange(put_off, -1));
    if (unified) return;
    throw PythonError("StateError", "llama.cpp finishes a raw copy or shift only in its next "
                      "decode; decode first");
}

// At both ends of a loan. It finds what did not come through `lib`, such as a call by ctypes.
void Context::resync(bool loan_begins) {
    open_loans = std::max(open_loans + (loan_begins ? 1 : -1), 0);
    watch(raw);
    watch(memory);
    llama_synchronize(raw);  // which is when llama.cpp counts
    const llama_perf_context_data counters = llama_perf_context(raw);
    const double work = counters.t_eval_ms + counters.t_p_eval_ms + counters.n_eval + counters.n_p_eval;
    const bool unseen_decode = !work_explained && work > work_at_resync;
    work_at_resync = work;
    work_explained = false;
    if (unseen_decode) forget_logits(CHANGED);
    if (!has_sequences()) return;
    for (int32_t seq = 0; seq < n_sequences; seq++) {
        const bool resized = cache_length(seq) != sequences[seq].cached;
        if (resized || unseen_decode) follow(seq, 0);
    }
}

}  // namespace pyllama

void pyllama_context_resync(pyllama_context * context, bool loan_begins) {
    pyllama::context_of(context).resync(loan_begins);
}
