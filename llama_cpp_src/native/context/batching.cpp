#include "context/batching.h"

#include <algorithm>

namespace pyllama {
namespace {

// The CPU's flash attention works on tiles of this many queries. Fewer are taken one by one.
constexpr size_t TILE = 64;
// The unit of cost is one query against one cell, inside a tile. These costs were measured on
// x86-64, and are not used for a GPU.
constexpr double UNTILED = 3;    // one query against one cell, outside a tile
constexpr double MASKED = 0.15;  // one query against one cell of another sequence
// A call reads all the weights, which costs about as much as this many more tokens would.
constexpr double TOKENS_PER_CALL = 12;
// A multiplication in attention costs this many multiplications by a weight.
constexpr double ATTENTION_COST = 2.7;

// The length of the run that starts at `at`.
size_t run_at(const Entry * entries, size_t at, size_t count) {
    size_t end = at;
    while (end < count && entries[end].seq == entries[at].seq) end++;
    return end - at;
}

// How many of the first entries form equally long runs of different sequences.
size_t equal_runs(const Cache & cache, const Entry * entries, size_t count) {
    std::vector<bool> seen(cache.sequences.size());
    const size_t run = run_at(entries, 0, count);
    size_t size = 0;
    for (; size < count && run_at(entries, size, count) == run; size += run) {
        if (seen[entries[size].seq]) break;
        seen[entries[size].seq] = true;
    }
    return size;
}

// How many cells at least one of these entries attends to.
double cells_seen(const Cache & cache, const Entry * entries, size_t count) {
    CellCount cells;
    for (size_t at = 0, run; at < count; at += run) {
        run = run_at(entries, at, count);
        cells.add(cache.sequences[entries[at].seq], entries[at + run - 1].index + 1);
    }
    return cells.total;
}

// The cost of attention if these entries make one call. A tile skips only the cells that none of
// its queries attends to.
double attention_cost(const Cache & cache, const Entry * entries, size_t count) {
    const bool apart = equal_runs(cache, entries, count) == count;
    const size_t slice = apart ? run_at(entries, 0, count) : count;  // queries that go together
    double cost = apart ? 0 : MASKED * count * cells_seen(cache, entries, count);
    for (size_t start = 0; start < count; start += slice) {
        for (size_t at = 0; at < slice; at += slice < TILE ? 1 : TILE) {
            const Entry * first = entries + start + at;
            cost += slice < TILE ? UNTILED * first->index
                                 : TILE * cells_seen(cache, first, std::min(TILE, slice - at));
        }
    }
    return cost;
}

// The cost of one more call, in the same unit.
double call_cost(const llama_model * model) {
    const double multiplications = 2.0 * llama_model_n_layer(model) * llama_model_n_embd(model);
    return TOKENS_PER_CALL * llama_model_n_params(model) / multiplications / ATTENTION_COST;
}

}  // namespace

size_t next_call_size(const Cache & cache, bool on_gpu, const Entry * entries, size_t count) {
    const size_t n_ubatch = llama_n_ubatch(cache.context);
    // The rows of a non-causal picture all attend to each other, so they must go in together.
    if (entries->media && entries->media->non_causal) return entries->media->count - entries->row;
    // Any other call has either tokens or embeddings.
    const auto is_other_kind = [entries](const Entry & each) {
        return !each.media != !entries->media || (each.media && each.media->non_causal);
    };
    const size_t n_alike = std::find_if(entries, entries + count, is_other_kind) - entries;

    // With a sliding window, no sequence may have tokens in a second micro-batch of one call.
    // llama_kv_cache::prepare places all the micro-batches of a call, as a dry run, before it
    // computes any. Reusing a cell that has left a window purges all earlier positions of that
    // sequence, and the dry run does not put them back, though an earlier micro-batch still attends
    // to them.
    count = std::min<size_t>(n_alike, cache.window > 0 ? n_ubatch : llama_n_batch(cache.context));
    // For these two kinds of cache, llama.cpp itself cuts a call into micro-batches of equal runs.
    if (!cache.unified || cache.recurrent) {
        return cache.window > 0 ? equal_runs(cache, entries, count) : count;
    }
    if (on_gpu || run_at(entries, 0, count) == count) return count;

    // On the CPU, groups of equal runs join the call for as long as that is cheaper than another.
    count = std::min(count, n_ubatch);
    const double another_call = call_cost(llama_get_model(cache.context));
    size_t size = equal_runs(cache, entries, count);
    while (size < count && size + run_at(entries, size, n_alike) <= count) {
        const size_t more = equal_runs(cache, entries + size, count - size);
        const double apart =
            attention_cost(cache, entries, size) + attention_cost(cache, entries + size, more);
        if (attention_cost(cache, entries, size + more) > apart + another_call) break;
        size += more;
    }
    return size;
}

}  // namespace pyllama
