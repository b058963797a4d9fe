#include "constraints/recognizer.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "guard/python_error.h"

namespace pyllama::gbnf {
namespace {

// Work is counted, not timed, so that a grammar passes or fails alike on every machine.
// A unit is one comparison: about a nanosecond.
constexpr size_t MAX_WORK = 200'000'000, WORK_PER_ITEM = 64, WORK_PER_SET = 1024;
// Unused frames are dropped once the frames have doubled in size, and grown by SPARE_FRAME_BYTES.
constexpr size_t MAX_FRAME_BYTES = 64 << 20, BYTES_PER_SET = 80, SPARE_FRAME_BYTES = 64 << 10;

}  // namespace

int32_t ItemSets::number(Items items) {
    std::sort(items.begin(), items.end());
    items.erase(std::unique(items.begin(), items.end()), items.end());
    uint64_t hash = 0;
    for (Item item : items) hash = (hash ^ hash >> 29 ^ item.key()) * 0x9E3779B97F4A7C15;
    for (auto [known, end] = by_hash.equal_range(hash); known != end; ++known) {
        if (sets[known->second] == items) return known->second;
    }
    held_bytes += BYTES_PER_SET + items.size() * sizeof(Item);
    sets.push_back(std::move(items));
    by_hash.emplace(hash, size() - 1);
    return size() - 1;
}

void Position::drop_unused_frames() {
    std::vector<bool> used(frames.size());
    for (Item item : items) used[item.frame] = true;
    for (int32_t frame = frames.size() - 1; frame > 0; frame--) {
        if (!used[frame]) continue;
        for (Item item : frames[frame]) used[item.frame] = true;
    }
    ItemSets kept;
    std::vector<int32_t> new_number(frames.size());
    const auto renumbered = [&](Items set) {
        for (Item & item : set) item.frame = new_number[item.frame];
        return set;
    };
    for (int32_t frame = 1; frame < frames.size(); frame++) {
        if (used[frame]) new_number[frame] = kept.number(renumbered(frames[frame]));
    }
    items = renumbered(items);
    frames = std::move(kept);
    bytes_in_use = frames.bytes();
}

Lookahead::Lookahead(const Program & program, Position & position)
    : program(program), position(position) {
    if (position.frames.bytes() > 2 * position.bytes_in_use + SPARE_FRAME_BYTES) {
        position.drop_unused_frames();
    }
    if (position.bytes_in_use > MAX_FRAME_BYTES) {
        throw PythonError("GrammarError", "the rules that are open in this text pass the limit of ",
                          MAX_FRAME_BYTES >> 20, " MiB; use repetition (*) in place of recursion");
    }
    row_of(position.items);  // this becomes the row `start`
}

Lookahead::Row Lookahead::after_text(Row row, std::string_view text) {
    for (const uint8_t byte : text) {
        const size_t edge = size_t(row) * 256 + byte;
        if (transitions[edge] == unknown) {
            const Row next = step(row, Op::Byte, byte, byte);  // may move `transitions`
            transitions[edge] = next;
        }
        row = transitions[edge];
        if (row == dead) break;
    }
    return row;
}

Lookahead::Row Lookahead::either(Row a, Row b) {
    if (a == dead || b == dead) return std::max(a, b);
    Items both = rows[a];
    both.insert(both.end(), rows[b].begin(), rows[b].end());
    return row_of(std::move(both));
}

Lookahead::Row Lookahead::row_of(Items items) {
    spend(items.size() * WORK_PER_ITEM);
    const Row row = rows.number(std::move(items));
    if (size_t(row) >= expansions.size()) {
        spend(WORK_PER_SET);
        expansions.resize(row + 1);
        transitions.resize(expansions.size() * 256, unknown);
    }
    return row;
}

// The row after reading any byte, or any token, in the range from `first` to `last`.
Lookahead::Row Lookahead::step(Row row, Op op, int32_t first, int32_t last) {
    const Items & readers = expanded(row).readers;
    spend(WORK_PER_ITEM + 2 * readers.size());
    Items moved;
    for (Item item : readers) {
        const State & state = program[item.state];
        if (state.op == op && state.first <= last && first <= state.last) {
            moved.push_back({state.next, item.frame});
        }
    }
    return moved.empty() ? dead : row_of(std::move(moved));
}

// Follows every fork, call and return that needs no input.
const Lookahead::Expansion & Lookahead::expanded(Row row) {
    if (expansions[row]) return *expansions[row];
    Expansion expansion;
    Items todo;
    std::unordered_set<uint64_t> seen;
    const auto reach = [&](Item item) {
        spend(WORK_PER_ITEM);
        if (seen.insert(item.key()).second) todo.push_back(item);
    };
    for (Item item : rows[row]) reach(item);

    std::map<int32_t, Items> callers;  // by the rule's first state
    while (!todo.empty() || !callers.empty()) {
        if (todo.empty()) {
            // Calls are made last, so that all the callers of a rule share its frame. Rules are
            // numbered callers first, so the lowest rule that waits cannot get another caller.
            auto call = callers.extract(callers.begin());
            spend(WORK_PER_SET / 2 + call.mapped().size() * WORK_PER_ITEM);
            reach({call.key(), position.frames.number(std::move(call.mapped()))});
            continue;
        }
        const Item item = todo.back();
        todo.pop_back();
        switch (const State & state = program[item.state]; state.op) {
            case Op::Return:
                expansion.complete |= item.frame == 0;
                for (Item caller : position.frames[item.frame]) reach(caller);
                break;
            case Op::Fork:
                reach({state.first, item.frame});
                reach({state.next, item.frame});
                break;
            case Op::Call:
                callers[state.first].push_back({state.next, item.frame});
                break;
            default:
                expansion.readers.push_back(item);
        }
    }
    return expansions[row].emplace(std::move(expansion));
}

void Lookahead::spend(size_t work) {
    if ((spent += work) > MAX_WORK) {
        throw PythonError("GrammarError", "matching one token passes the limit of ", MAX_WORK,
                          " steps: the grammar can read this text in too many ways. Make its "
                          "alternatives begin differently, or use fewer of them");
    }
}

}  // namespace pyllama::gbnf
