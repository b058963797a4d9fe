// Cutting a batch into calls to llama.cpp.
#include "guard/guard.h"

#include <algorithm>

#include "context/context.h"

namespace pyllama {
namespace {

// The costs of the CPU's flash attention, in units of one query against one cell in a tile. They
// were measured on x86-64, and no GPU goes by them.
constexpr size_t TILE = 64;      // queries; a smaller batch takes them one by one
constexpr double UNTILED = 3;    // for a query against a cell that it sees
constexpr double MASKED = 0.15;  // for a query against a cell that it does not
// A call reads all the weights, which costs about as much as a dozen more tokens would. A
// multiplication in attention costs 2.7 of one by a weight.
constexpr double TOKENS_PER_CALL = 12, ATTENTION_COST = 2.7;

// How many of the entries from `at` on belong to one sequence.
size_t run_at(const Entry * entries, size_t at, size_t count) {
    size_t end = at;
    while (end < count && entries[end].seq == entries[at].seq) end++;
    return end - at;
}

// How many entries form equally long runs of different sequences.
size_t equal_runs(const Entry * entries, size_t count, size_t n_sequences) {
    std::vector<bool> seen(n_sequences);
    const size_t run = run_at(entries, 0, count);
    size_t size = 0;
    for (; size < count && run_at(entries, size, count) == run; size += run) {
        if (seen[entries[size].seq]) break;
        seen[entries[size].seq] = true;
    }
    return size;
}

}  // namespace

// The cells that any of these entries sees.
double Context::cells_seen(const Entry * entries, size_t count) const {
    CellCount cells;
    for (size_t at = 0, run; at < count; at += run) {
        run = run_at(entries, at, count);
        cells.add(sequences[entries[at].seq], entries[at + run - 1].index + 1);
    }
    return cells.total;
}

// Equal runs each attend to their own cells. In any other call every query goes through the cells
// of all its sequences, and a tile skips only those that none of its queries sees.
double Context::attention_cost(const Entry * entries, size_t count) const {
    const bool apart = equal_runs(entries, count, sequences.size()) == count;
    const size_t slice = apart ? run_at(entries, 0, count) : count;
    double cost = apart ? 0 : MASKED * count * cells_seen(entries, count);
    for (size_t start = 0; start < count; start += slice) {
        for (size_t at = 0; at < slice; at += slice < TILE ? 1 : TILE) {
            const Entry * first = entries + start + at;
            cost += slice < TILE ? UNTILED * first->index
                                 : TILE * cells_seen(first, std::min(TILE, slice - at));
        }
    }
    return cost;
}

size_t Context::call_size(const Entry * entries, size_t count) const {
    // A call has either tokens or embeddings. Tokens that all see each other take one micro-batch.
    if (entries->media) {
        const size_t rest = entries->media->count - entries->row;
        return entries->media->non_causal ? rest : std::min(rest, n_ubatch);
    }
    count = std::find_if(entries, entries + count, [](auto & each) { return each.media; }) - entries;
    const size_t whole = count;
    count = std::min(count, window > 0 ? n_ubatch : n_batch);
    // llama_kv_cache::prepare places all the micro-batches of a call, as a dry run, before it
    // computes any. Reusing a cell that has left a window purges all earlier positions of that
    // sequence, and the dry run does not put them back, though an earlier micro-batch still attends
    // to them. So with a window, no sequence may have tokens in a second micro-batch of one call.
    // These caches cut a call into micro-batches of equal runs.
    if (!unified || recurrent) {
        return window > 0 ? equal_runs(entries, count, sequences.size()) : count;
    }
    if (model.on_gpu || run_at(entries, 0, count) == count) return count;

    // On the CPU, groups of equal runs join a call only while that is cheaper than another call.
    count = std::min(count, n_ubatch);
    const double attention = 2.0 * llama_model_n_layer(model.raw) * llama_model_n_embd(model.raw);
    const double call = TOKENS_PER_CALL * llama_model_n_params(model.raw) / attention / ATTENTION_COST;
    size_t size = equal_runs(entries, count, sequences.size());
    while (size < count && size + run_at(entries, size, whole) <= count) {
        const size_t more = equal_runs(entries + size, count - size, sequences.size());
        const double apart = attention_cost(entries, size) + attention_cost(entries + size, more);
        if (attention_cost(entries, size + more) > apart + call) break;
        size += more;
    }
    return size;
}

}  // namespace pyllama
