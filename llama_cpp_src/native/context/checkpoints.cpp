#include "context/checkpoints.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

namespace pyllama {
namespace {

// Chat templates rewrite the last few tokens of a prompt, and people the last few dozen.
constexpr int32_t BEFORE_PROMPT_END[] = {72, 8};
// A checkpoint near a prompt's end is skipped if it is closer than this to the previous one.
constexpr int32_t MIN_DISTANCE = 8;
// A branch gets a checkpoint only if the run shares this many tokens with the other sequence.
constexpr int32_t MIN_SHARED = 32;
// The tokens between periodic checkpoints. A GPU replays faster, and a checkpoint costs it more,
// because the state has to be copied to the host.
constexpr int32_t CPU_PERIOD = 64, GPU_PERIOD = 512;
// How many checkpoints a sequence keeps of each Kind.
constexpr size_t MAX_OF_KIND[] = {2, 2, 1};

// In a saved state, this comes before the bytes of each checkpoint.
struct SavedHeader {
    int32_t length, kind;
    uint64_t size;
};

}  // namespace

std::vector<uint8_t> partial_state(llama_context * context, int32_t seq) {
    std::vector<uint8_t> state(llama_state_seq_get_size_ext(context, seq, PARTIAL));
    state.resize(llama_state_seq_get_data_ext(context, state.data(), state.size(), seq, PARTIAL));
    return state;
}

bool load_partial_state(llama_context * context, int32_t seq, const std::vector<uint8_t> & state) {
    return !state.empty() &&
           llama_state_seq_set_data_ext(context, state.data(), state.size(), seq, PARTIAL);
}

Checkpoints::Checkpoints(llama_context * const & context, const std::vector<Sequence> & sequences,
                         const MediaTable & media, size_t max_bytes, bool on_gpu)
    : context(context), sequences(sequences), media(media), max_bytes(max_bytes),
      period(on_gpu ? GPU_PERIOD : CPU_PERIOD), by_sequence(sequences.size()) {}

void Checkpoints::plan(const pyllama_run & run, const llama_token * tokens, size_t first_entry,
                       std::vector<Planned> & planned) const {
    const Sequence & held = sequences[run.seq];
    const int32_t start = held.length(), count = run.count - run.drafted;
    if (!max_bytes || count < 2 || !held.replayable()) return;
    std::vector<std::pair<int32_t, Kind>> wanted;  // each with its offset in the run
    // Where this sequence starts to differ from another, as after a shared system prompt, later
    // sequences are likely to differ too.
    int32_t shared = 0;
    for (const Sequence & other : sequences) {
        // A checkpoint's place shows in `cached_tokens`, so it must not depend on another tenant.
        if (other.scope != held.scope || other.length() < start ||
            !std::equal(held.tokens.begin(), held.tokens.end(), other.tokens.begin())) {
            continue;
        }
        const auto rest = other.tokens.begin() + start;
        const auto end = std::mismatch(tokens, tokens + count, rest, other.tokens.end()).first;
        shared = std::max<int32_t>(shared, end - tokens);
    }
    if (shared >= MIN_SHARED && shared < count) wanted.push_back({shared, BRANCH});
    if (const int32_t offset = held.expected_branch - start;
        held.expected_branch > 0 && offset >= 0 && offset < count) {
        wanted.push_back({offset, BRANCH});
    }
    for (const int32_t before : BEFORE_PROMPT_END) {  // a run that wants logits ends its prompt
        if (run.outputs) wanted.push_back({std::max(count - before, 0), PROMPT_END});
    }
    for (auto & each : wanted) each.first = media.round_down(tokens, each.first);
    std::sort(wanted.begin(), wanted.end());
    int32_t previous = latest(run.seq);
    for (const auto & [offset, kind] : wanted) {
        if (start + offset < previous + MIN_DISTANCE && kind != BRANCH) continue;
        previous = start + offset;
        planned.push_back({first_entry + offset, kind});
    }
}

void Checkpoints::take_periodic(const Entry * entries, size_t count) {
    for (size_t at = 0; max_bytes && at < count; at++) {
        const int32_t seq = entries[at].seq;
        const bool due = entries[at].index + 1 >= latest(seq) + period;
        const bool ends_run = at + 1 == count || entries[at + 1].seq != seq;
        if (due && ends_run && entries[at].ends_media()) take(seq, entries[at].index + 1, PERIODIC);
    }
}

void Checkpoints::take(int32_t seq, int32_t length, Kind kind) {
    if (length == 0 || !sequences[seq].replayable()) return;
    if (length == latest(seq)) {  // one copy will do, under the more important kind
        by_sequence[seq].back().kind = std::max(kind, by_sequence[seq].back().kind);
    } else if (llama_state_seq_get_size_ext(context, seq, PARTIAL) <= max_bytes) {
        keep(seq, length, kind, partial_state(context, seq));
    }
}

// Adds a checkpoint, and drops older ones to stay within MAX_OF_KIND and `max_bytes`.
void Checkpoints::keep(int32_t seq, int32_t length, Kind kind, std::vector<uint8_t> state) {
    std::vector<Checkpoint> & own = by_sequence[seq];
    const auto same_kind = [kind](const Checkpoint & each) { return each.kind == kind; };
    if (size_t(std::count_if(own.begin(), own.end(), same_kind)) >= MAX_OF_KIND[kind]) {
        own.erase(std::find_if(own.begin(), own.end(), same_kind));
    }
    own.push_back({length, kind, next_serial++,
                   std::make_shared<const std::vector<uint8_t>>(std::move(state))});
    while (total_bytes() > max_bytes) {
        std::vector<Checkpoint> * oldest = nullptr;
        for (std::vector<Checkpoint> & each : by_sequence) {
            if (each.empty()) continue;
            if (!oldest || each.front().serial < oldest->front().serial) oldest = &each;
        }
        oldest->erase(oldest->begin());
    }
}

size_t Checkpoints::total_bytes() const {
    std::unordered_set<int64_t> counted;  // copies of a sequence share its checkpoints' bytes
    size_t total = 0;
    for (const std::vector<Checkpoint> & own : by_sequence) {
        for (const Checkpoint & each : own) {
            if (counted.insert(each.serial).second) total += each.state->size();
        }
    }
    return total;
}

const Checkpoints::Checkpoint * Checkpoints::find(int32_t seq, int32_t length) const {
    const std::vector<Checkpoint> & own = by_sequence[seq];
    const auto found =
        std::find_if(own.rbegin(), own.rend(), [=](auto & each) { return each.length <= length; });
    return found == own.rend() ? nullptr : &*found;
}

int32_t Checkpoints::latest(int32_t seq) const {
    return by_sequence[seq].empty() ? 0 : by_sequence[seq].back().length;
}

int32_t Checkpoints::last_within(int32_t seq, int32_t length) const {
    const Checkpoint * found = find(seq, length);
    return found ? found->length : 0;
}

int32_t Checkpoints::load(int32_t seq, int32_t length) {
    const Checkpoint * found = find(seq, length);
    return found && load_partial_state(context, seq, *found->state) ? found->length : 0;
}

std::vector<int32_t> Checkpoints::likely_cuts(int32_t seq, int32_t length) const {
    std::vector<int32_t> lengths;
    const Checkpoint * last = find(seq, length - MIN_DISTANCE);
    for (const Checkpoint & each : by_sequence[seq]) {
        const bool wanted = each.kind != PERIODIC || &each == last;
        if (wanted && each.length < length) lengths.push_back(each.length);
    }
    return lengths;
}

const std::vector<uint8_t> * Checkpoints::state_at(int32_t seq, int32_t length) const {
    const Checkpoint * found = find(seq, length);
    return found && found->length == length ? found->state.get() : nullptr;
}

void Checkpoints::drop_after(int32_t seq, int32_t length) {
    std::vector<Checkpoint> & own = by_sequence[seq];
    while (!own.empty() && own.back().length > length) own.pop_back();
}

size_t Checkpoints::save(int32_t seq, uint8_t * out) const {
    size_t size = 0;
    for (const Checkpoint & each : by_sequence[seq]) {
        const SavedHeader header{each.length, each.kind, each.state->size()};
        if (out) {
            std::memcpy(out + size, &header, sizeof header);
            std::memcpy(out + size + sizeof header, each.state->data(), header.size);
        }
        size += sizeof header + header.size;
    }
    return size;
}

// Checkpoints only save time, so one that is damaged or does not fit ends the reading quietly.
void Checkpoints::restore(int32_t seq, const uint8_t * bytes, size_t size) {
    for (SavedHeader header; size >= sizeof header; bytes += header.size, size -= header.size) {
        std::memcpy(&header, bytes, sizeof header);
        bytes += sizeof header, size -= sizeof header;
        if (header.size > size || header.size > max_bytes || header.length <= latest(seq) ||
            header.length > sequences[seq].cached || header.kind < 0 || header.kind > BRANCH) {
            return;
        }
        keep(seq, header.length, Kind(header.kind), {bytes, bytes + header.size});
    }
}

}  // namespace pyllama
