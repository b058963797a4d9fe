// Recognises the prefixes of a context-free language in polynomial time.
//
// A grammar is an automaton whose rules call each other. Where llama.cpp keeps a stack for each
// way of reading the text, we keep a graph: all who call a rule at one place share one frame, the
// set of items to return to. Equal frames are stored once, so ordinary grammars revisit a few sets
// of items, and trying a whole vocabulary is mostly table look-ups.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace pyllama::gbnf {

// The format is described in pyllama/constraints/gbnf/program.py.
enum class Op : int32_t { Return, Fork, Call, Byte, Token, Named };
struct State {
    Op op;
    int32_t first, last, next;
};
using Program = std::vector<State>;

struct Item {
    int32_t state, frame;

    uint64_t key() const { return uint64_t(frame) << 32 | uint32_t(state); }
    bool operator<(Item other) const { return key() < other.key(); }
    bool operator==(Item other) const { return key() == other.key(); }
};
using Items = std::vector<Item>;

// Numbers distinct sets of items, in order of arrival. The empty set is number 0.
class ItemSets {
public:
    ItemSets() { number({}); }
    int32_t number(Items items);
    const Items & operator[](int32_t number) const { return sets[number]; }
    int32_t size() const { return sets.size(); }
    size_t bytes() const { return held_bytes; }

private:
    std::vector<Items> sets;
    std::unordered_multimap<uint64_t, int32_t> by_hash;
    size_t held_bytes = 0;
};

// Where the text so far has led.
struct Position {
    explicit Position(const Program & program) : items{{int32_t(program.size()) - 1, 0}} {}
    void drop_unused_frames();

    Items items;
    ItemSets frames;  // a frame refers only to earlier ones; a return to frame 0 ends the text
    size_t bytes_in_use = 0;
};

// Tries continuations of a position, within one budget of work. A `Row` stands for a set of items.
// The compiler leaves no state that cannot finish, so any row but `dead` is a valid prefix.
class Lookahead {
public:
    using Row = int32_t;
    static constexpr Row dead = 0, start = 1;

    Lookahead(const Program & program, Position & position);

    Row after_text(Row row, std::string_view text);
    Row after_token(Row row, int32_t token) { return step(row, Op::Token, token, token); }
    Row after_any_token(Row row) { return step(row, Op::Token, 0, INT32_MAX); }
    Row either(Row a, Row b);
    bool is_complete(Row row) { return expanded(row).complete; }
    void move_to(Row row) { position.items = rows[row]; }

private:
    struct Expansion {
        Items readers;  // the items that wait for a byte or a token
        bool complete = false;
    };
    static constexpr Row unknown = -1;

    Row row_of(Items items);
    Row step(Row row, Op op, int32_t first, int32_t last);
    const Expansion & expanded(Row row);
    void spend(size_t work);

    const Program & program;
    Position & position;
    ItemSets rows;
    std::deque<std::optional<Expansion>> expansions;  // by row
    std::vector<Row> transitions;                     // by row, then byte
    size_t spent = 0;
};

}  // namespace pyllama::gbnf
