// Checkpoints: copies of the part of a cache that cannot go back, which is a recurrent state or a
// window. With one, a sequence is cut back to it, and not to nothing.
#include "guard/guard.h"

#include <algorithm>
#include <cstring>

#include "context/context.h"

namespace pyllama {
namespace {

// Chat templates rewrite the last few tokens of a prompt, and people the last few dozen.
constexpr int32_t BEFORE_PROMPT_END[] = {72, 8};
constexpr int32_t NEAR = 8, WORTH_SHARING = 32;
// Between periodic checkpoints. A GPU computes that much sooner, and has to send its state over.
constexpr int32_t CPU_PERIOD = 64, GPU_PERIOD = 512;
constexpr size_t KEPT[] = {2, 2, 1};  // for each sequence, by Checkpoint::Kind

struct SavedHead {
    int32_t length, kind;
    uint64_t size;
};

int32_t latest(const Sequence & held) {
    return held.checkpoints.empty() ? 0 : held.checkpoints.back().length;
}

}  // namespace

std::vector<uint8_t> Context::partial_state(int32_t seq) {
    constexpr auto PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    std::vector<uint8_t> state(llama_state_seq_get_size_ext(raw, seq, PARTIAL));
    state.resize(llama_state_seq_get_data_ext(raw, state.data(), state.size(), seq, PARTIAL));
    return state;
}

bool Context::load_partial_state(int32_t seq, const std::vector<uint8_t> & state) {
    return !state.empty() && llama_state_seq_set_data_ext(raw, state.data(), state.size(), seq,
                                                          LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
}

// Where, in the run of a prompt, checkpoints are to be taken.
void Context::plan_checkpoints(const pyllama_run & run, const llama_token * tokens, size_t entry,
                               std::vector<PlannedCheckpoint> & planned) const {
    const Sequence & held = sequences[run.seq];
    const int32_t start = held.length(), count = run.count - run.drafted;
    if (!max_checkpoint_bytes || count < 2 || !held.replayable()) return;
    std::vector<std::pair<int32_t, Checkpoint::Kind>> wanted;
    // Where it parts from another sequence, as after a system prompt, more are likely to.
    int32_t shared = 0;
    for (const Sequence & other : sequences) {
        if (other.length() < start || !std::equal(held.tokens.begin(), held.tokens.end(),
                                                  other.tokens.begin())) {
            continue;
        }
        const auto rest = other.tokens.begin() + start;
        const auto end = std::mismatch(tokens, tokens + count, rest, other.tokens.end()).first;
        shared = std::max<int32_t>(shared, end - tokens);
    }
    if (shared >= WORTH_SHARING && shared < count) wanted.push_back({shared, Checkpoint::BRANCH});
    for (const int32_t before : BEFORE_PROMPT_END) {
        if (run.outputs) wanted.push_back({std::max(count - before, 0), Checkpoint::PROMPT_END});
    }
    for (auto & each : wanted) each.first = media.uncut(tokens, each.first);
    std::sort(wanted.begin(), wanted.end());
    int32_t previous = latest(held);
    for (const auto & [offset, kind] : wanted) {
        if (start + offset < previous + NEAR && kind != Checkpoint::BRANCH) continue;
        previous = start + offset;
        planned.push_back({entry + offset, kind});
    }
}

void Context::take_periodic_checkpoints(const Entry * entries, size_t count) {
    const int32_t period = model.on_gpu ? GPU_PERIOD : CPU_PERIOD;
    for (size_t at = 0; max_checkpoint_bytes && at < count; at++) {
        const int32_t seq = entries[at].seq;
        const bool due = entries[at].index + 1 >= latest(sequences[seq]) + period;
        const bool ends_run = at + 1 == count || entries[at + 1].seq != seq;
        if (due && ends_run && entries[at].ends_media()) {
            take_checkpoint(seq, entries[at].index + 1, Checkpoint::PERIODIC);
        }
    }
}

void Context::take_checkpoint(int32_t seq, int32_t length, Checkpoint::Kind kind) {
    Sequence & held = sequences[seq];
    if (length == 0 || !held.replayable()) return;
    if (length == latest(held)) {
        held.checkpoints.back().kind = std::max(kind, held.checkpoints.back().kind);
        return;
    }
    const size_t size = llama_state_seq_get_size_ext(raw, seq, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    if (size <= max_checkpoint_bytes) keep_checkpoint(seq, length, kind, partial_state(seq));
}

void Context::keep_checkpoint(int32_t seq, int32_t length, Checkpoint::Kind kind,
                              std::vector<uint8_t> state) {
    std::vector<Checkpoint> & own = sequences[seq].checkpoints;
    const auto alike = [kind](const Checkpoint & each) { return each.kind == kind; };
    if (size_t(std::count_if(own.begin(), own.end(), alike)) >= KEPT[kind]) {
        own.erase(std::find_if(own.begin(), own.end(), alike));
    }
    own.push_back({length, kind, checkpoints_taken++,
                   std::make_shared<const std::vector<uint8_t>>(std::move(state))});
    while (checkpoint_bytes() > max_checkpoint_bytes) {  // the oldest in the context goes
        Sequence * oldest = nullptr;
        for (Sequence & each : sequences) {
            if (each.checkpoints.empty()) continue;
            if (!oldest || each.checkpoints[0].serial < oldest->checkpoints[0].serial) oldest = &each;
        }
        oldest->checkpoints.erase(oldest->checkpoints.begin());
    }
}

size_t Context::checkpoint_bytes() const {
    std::unordered_map<int64_t, size_t> sizes;  // copies of a sequence share its checkpoints
    size_t total = 0;
    for (const Sequence & held : sequences) {
        for (const Checkpoint & each : held.checkpoints) {
            if (sizes.emplace(each.serial, each.state->size()).second) total += each.state->size();
        }
    }
    return total;
}

bool Context::rewind_to_checkpoint(int32_t seq, int32_t length) {
    Sequence & held = sequences[seq];
    const Checkpoint * found = held.checkpoint_before(length);
    if (!found || !load_partial_state(seq, *found->state)) return false;
    // In a cache whose windowed layers are full-size, the window now has cells of its own.
    if (window > 0 && !small_window) held.share_at_most(std::max(found->length - window, 0));
    return llama_memory_seq_rm(memory, seq, media.position(held.tokens, found->length), -1) &&
           cache_length(seq) == found->length;
}

size_t Context::save_checkpoints(int32_t seq, uint8_t * out) {
    size_t size = 0;
    for (const Checkpoint & each : sequence(seq).checkpoints) {
        const SavedHead head{each.length, each.kind, each.state->size()};
        if (out) {
            std::memcpy(out + size, &head, sizeof head);
            std::memcpy(out + size + sizeof head, each.state->data(), head.size);
        }
        size += sizeof head + head.size;
    }
    return size;
}

void Context::restore_checkpoints(int32_t seq, const uint8_t * bytes, size_t size) {
    const Sequence & held = sequence(seq);
    for (SavedHead head; size >= sizeof head; bytes += head.size, size -= head.size) {
        std::memcpy(&head, bytes, sizeof head);
        bytes += sizeof head, size -= sizeof head;
        if (head.size > size || head.length <= latest(held) || head.length > held.cached ||
            head.kind < 0 || head.kind > Checkpoint::BRANCH || head.size > max_checkpoint_bytes) {
            return;
        }
        keep_checkpoint(seq, head.length, Checkpoint::Kind(head.kind), {bytes, bytes + head.size});
    }
}

}  // namespace pyllama

using namespace pyllama;

size_t pyllama_memory_save_checkpoints(pyllama_context * context, int32_t seq, uint8_t * out) {
    return context_of(context).save_checkpoints(seq, out);
}

void pyllama_memory_restore_checkpoints(pyllama_context * context, int32_t seq,
                                        const uint8_t * bytes, size_t size) {
    context_of(context).restore_checkpoints(seq, bytes, size);
}
