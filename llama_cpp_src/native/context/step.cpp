// The step decodes a batch and samples its outputs in one native call, and then goes on to further
// tokens for as long as that is worth it.
//
// Say that a sequence's last sampled token is A, and that the caller guesses that B and C will
// follow. It sends a run of A B C, with `drafted` = 2. One decode gives the logits after each of
// the three. Sampling after A draws B, as guessed, so the logits after B are valid too. Sampling
// there draws X. The step removes C from the sequence, and returns B X.
//
// If every run has a sampler and none has a draft, the step feeds each stream the token that it
// drew, and samples again. Each such decode is a *round*. The rounds end when time is up, or when
// any stream ends, fails, reaches its `limit` or draws a token with one of its `pause` bytes.
#include "guard/guard.h"

#include <algorithm>
#include <utility>

#include "context/context.h"
#include "platform/openmp.h"
#include "sampling/sampler.h"

using namespace std::chrono;

namespace pyllama {
namespace {

// Every return to Python costs time: half a millisecond when the reader that it wakes takes a core
// from llama.cpp, and 5 ms or more when another thread has the GIL. So a step may take FEW_ROUNDS
// in any case. It takes more until it has run for WORK_PER_RETURN times as long as Python took
// since the previous step. It starts no round that would take it past LONGEST_STEP.
constexpr int FEW_ROUNDS = 8;
constexpr int WORK_PER_RETURN = 50;
constexpr auto LONGEST_STEP = 100ms;

// A run that has a sampler, and the tokens that have been drawn for it in this step.
struct Stream {
    pyllama_run * run;
    std::vector<llama_token> & drawn;
};

// Samples one token for the stream. Returns whether the stream may draw another.
bool draw(Context & context, Stream & stream, int64_t index) {
    Sampler & sampler = sampler_of(stream.run->sampler);
    try {
        const float * const logits = context.logits.row(index);
        const llama_token token = sampler.sample(logits);
        sampler.report(logits, token);
        stream.drawn.push_back(token);
    } catch (const std::exception &) {
        sampler.failure = std::current_exception();  // the other streams go on
        stream.run->failed = true;
        return false;
    }
    const Vocabulary & vocabulary = context.model.vocabulary;
    const llama_token token = stream.drawn.back();
    // This reads a control token's spelling too, because a stop string may spell one.
    for (const unsigned char byte : vocabulary.piece(token)) {
        if (stream.run->pause >> (byte % 64) & 1) return false;
    }
    return !vocabulary.ends_generation(token) && int32_t(stream.drawn.size()) < stream.run->limit;
}

// Samples after the run's last certain token, and on through its draft for as long as sampling
// agrees with it. Then removes the rest of the draft. `last` is the index in the batch of the run's
// last token. Each token is an ordinary draw, so a draft cannot change the outcome.
bool draw_through_draft(Context & context, Stream & stream, const llama_token * tokens,
                        int64_t last) {
    sampler_of(stream.run->sampler).clear_reports();
    int64_t index = last - stream.run->drafted;
    bool more = draw(context, stream, index);
    while (more && index < last && stream.drawn.back() == tokens[index + 1]) {
        more = draw(context, stream, ++index);
    }
    const int32_t seq = stream.run->seq;
    context.cache.truncate(seq, context.cache.sequence(seq).length() - (last - index));
    return more && stream.run->drafted == 0;
}

// Whether the stream's constraint forces the next tokens. The step then ends, so that the caller
// can send them as a draft, which is quicker than a round for each.
bool has_draft(const Stream & stream) {
    Sampler & sampler = sampler_of(stream.run->sampler);
    const size_t left = stream.run->limit - stream.drawn.size() - 1;
    return !sampler.draft(std::min(sampler.draft_room, left)).empty();
}

// One round: feeds every stream its last token and draws again. Returns whether all may go on.
bool continue_streams(Context & context, std::vector<Stream> & streams,
                      const pyllama_flag * abort) {
    std::vector<pyllama_run> runs;
    std::vector<llama_token> tokens;
    for (const Stream & stream : streams) {
        runs.push_back({stream.run->seq, -1, 1, 1});
        tokens.push_back(stream.drawn.back());
    }
    try {
        context.decode(runs.data(), runs.size(), tokens.data(), abort);
    } catch (const PythonError &) {
        // The tokens drawn so far must reach the caller. Its next step will meet the same error.
        return false;
    }
    bool more = true;
    for (size_t i = 0; i < streams.size(); i++) more &= draw(context, streams[i], i);
    return more;
}

}  // namespace
}  // namespace pyllama

using namespace pyllama;

void pyllama_step(pyllama_context * visible, pyllama_run * runs, size_t n_runs,
                  const llama_token * tokens, const pyllama_flag * abort) {
    Context & context = context_of(visible);
    const auto started = steady_clock::now();
    const auto worthwhile =
        std::min<steady_clock::duration>(started - context.last_step.ended, LONGEST_STEP) *
        WORK_PER_RETURN;
    context.decode(runs, n_runs, tokens, abort);

    context.last_step.sampled.assign(n_runs, {});
    std::vector<Stream> streams;
    bool more = true;
    int64_t last = -1;
    for (pyllama_run * run = runs; run < runs + n_runs; run++) {
        last += run->count;
        if (run->sampler) streams.push_back({run, context.last_step.sampled[run - runs]});
        more &= run->sampler && draw_through_draft(context, streams.back(), tokens, last);
    }
    auto before = started;
    for (int rounds = 1; more; rounds++) {
        if (std::any_of(streams.begin(), streams.end(), has_draft)) break;
        const auto now = steady_clock::now();
        // How long the step will have taken after one more round as long as the last.
        const auto after_next = (now - started) + (now - before);
        if (after_next > LONGEST_STEP || (rounds >= FEW_ROUNDS && after_next > worthwhile)) break;
        before = now;
        more = continue_streams(context, streams, abort);
    }

    for (const Stream & stream : streams) {
        stream.run->sampled = stream.drawn.data();
        stream.run->n_sampled = stream.drawn.size();
    }
    // A context that moves from thread to thread would leave an idle OpenMP team on each, and idle
    // teams slow the others down.
    const auto thread = std::this_thread::get_id();
    if (std::exchange(context.last_step.thread, thread) != thread) openmp::release_team();
    context.last_step.ended = steady_clock::now();
}
