// Recognises the prefixes of a context-free language in polynomial time.
//
// A grammar is compiled to an automaton whose rules call each other. An *item* is one way of
// reading the text so far: a state of the automaton, and a *frame*, which is the set of items to
// return to when the current rule ends. Take this grammar, and the text "((":
//
//     root ::= "(" root ")a" | "(" root ")b" | "x"
//
// llama.cpp keeps a stack for each way of reading that: aa, ab, ba and bb. Their number doubles
// with each "(". Here, all the items that call a rule at one place in the text share one frame:
//
//     at the start  frame R = {end the text}
//     after "("     frame A = {go on at ")a" in frame R, go on at ")b" in frame R}
//     after "(("    frame B = {go on at ")a" in frame A, go on at ")b" in frame A}
//
// So each "(" adds one frame of two items. Equal sets of items are stored once, and ordinary
// grammars keep coming back to a few of them, so trying a whole vocabulary is mostly table
// look-ups.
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

// Gives each distinct set of items a number, in order of arrival. The empty set is number 0.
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

// Where the text so far has led: every way of reading it, and the frames that those refer to.
struct Position {
    explicit Position(const Program & program) : items{{int32_t(program.size()) - 1, 0}} {}
    void drop_unused_frames();

    Items items;
    // A frame refers only to frames with lower numbers. A return to frame 0 ends the text.
    ItemSets frames;
    size_t bytes_in_use = 0;  // what `frames` took just after the last drop_unused_frames()
};

// Tries continuations of a position, all within one budget of work. A `Row` is the number of a set
// of items, and so a row of the table of transitions, which is filled in on demand. The compiler
// leaves no state from which the text cannot be finished, so any row but `dead` is a valid prefix.
class Lookahead {
public:
    using Row = int32_t;
    static constexpr Row dead = 0, start = 1;

    Lookahead(const Program & program, Position & position);

    Row after_text(Row row, std::string_view text);
    Row after_token(Row row, int32_t token) { return step(row, Op::Token, token, token); }
    Row after_any_token(Row row) { return step(row, Op::Token, 0, INT32_MAX); }
    Row either(Row a, Row b);  // the union of the two
    bool is_complete(Row row) { return expanded(row).complete; }
    void move_to(Row row) { position.items = rows[row]; }

private:
    struct Expansion {
        Items readers;          // the items that wait for a byte or a token
        bool complete = false;  // whether the text may end here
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
