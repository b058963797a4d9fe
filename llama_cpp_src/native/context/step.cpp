// The step decodes a batch and samples its outputs in one native call, and then goes on to further
// tokens for as long as that is worth it. Each decode, with its sampling, is a *round*.
//
// Say that a sequence's last sampled token is A, and that B and C are guessed to follow. The round
// has a run of A B C, with `drafted` = 2. One decode gives the logits after each of the three.
// Sampling after A draws B, as guessed, so the logits after B are valid too. Sampling there draws
// X. The round removes C from the sequence, and has drawn B X. A recurrent state cannot lose just
// C. It goes back to a copy from before the round, and the next decode replays A B.
//
// The caller may give the first round's drafts. Otherwise each sampler's `Drafter` chooses them.
//
// If every run has a sampler and the caller gave no draft, the step feeds each stream the token
// that it drew, in another round. The rounds end when time is up, or when any stream ends, fails,
// reaches its `limit` or draws a token with one of its `pause` bytes. So the clock decides which
// step a round falls in, but not what its batch holds. That matters, because another batch rounds
// its sums differently, and the same seed could then give another text.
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

// One of the caller's runs, as it stands in the round under way.
struct Stream {
    pyllama_run & given;
    std::vector<llama_token> & drawn;  // in the whole step
    pyllama_run run;
    std::vector<llama_token> tokens;  // those of `run`, which end with its draft

    Sampler & sampler() const { return sampler_of(given.sampler); }
    bool takes_own_drafts() const { return given.sampler && sampler().drafts != PYLLAMA_NO_DRAFTS; }
};

class Step {
public:
    Step(Context & context, std::vector<Stream> & streams, const pyllama_flag * abort)
        : context(context), cache(context.cache), streams(streams), abort(abort),
          all_sample(std::all_of(streams.begin(), streams.end(),
                                 [](const Stream & each) { return each.given.sampler; })) {}

    // Runs one round. Returns whether another may follow.
    bool round() {
        add_drafts();
        std::vector<pyllama_run> runs;
        std::vector<llama_token> tokens;
        std::vector<std::vector<uint8_t>> states(streams.size());
        for (const Stream & stream : streams) {
            if (stream.run.drafted) states[runs.size()] = cache.state_before_draft(stream.run.seq);
            runs.push_back(stream.run);
            tokens.insert(tokens.end(), stream.tokens.begin(), stream.tokens.end());
        }
        context.decode(runs.data(), runs.size(), tokens.data(), abort);
        bool more = all_sample;
        int64_t end = 0;
        for (size_t i = 0; i < streams.size(); i++) {
            end += runs[i].count;
            if (runs[i].sampler) more &= draw_through_draft(streams[i], end, states[i]);
        }
        return more && most_to_replay() <= PYLLAMA_MAX_DRAFT_BATCH;
    }

    // The most tokens that any stream's cache lacks.
    int32_t most_to_replay() const {
        int32_t most = 0;
        for (const Stream & stream : streams) most = std::max(most, to_replay(stream));
        return most;
    }

    // Replays what a wrong draft has cost a cache, which an engine would else take for a prompt.
    // That replaces the logits, so it is left undone if the caller may want to read them.
    void replay() {
        std::vector<pyllama_run> runs;
        for (const Stream & stream : streams) {
            const int32_t count = all_sample && stream.takes_own_drafts() ? to_replay(stream) : 0;
            if (count == 0 || count > PYLLAMA_MAX_DRAFT_BATCH) continue;
            runs.push_back({stream.run.seq, -1, 0, 0});  // with no tokens of its own
        }
        if (!runs.empty()) context.decode(runs.data(), runs.size(), nullptr, abort);
    }

private:
    int32_t to_replay(const Stream & stream) const {
        return cache.sequence(stream.run.seq).length() - cache.usable_length(stream.run.seq);
    }

    // Whether the caller must see this token before another is drawn.
    bool pauses(const Stream & stream, llama_token token) const {
        const Vocabulary & vocabulary = context.model.vocabulary;
        // This reads a control token's spelling too, because a stop string may spell one.
        for (const unsigned char byte : vocabulary.piece(token)) {
            if (stream.given.pause >> (byte % 64) & 1) return true;
        }
        return vocabulary.ends_generation(token);
    }

    // A batch gets drafts only if it has nothing but one token of each stream. Any other is busy
    // enough, or has logits that Python will look for by their place in it.
    void add_drafts() {
        const auto is_longer = [](const Stream & each) { return each.run.count > 1; };
        if (!all_sample || !context.raw || streams.size() > PYLLAMA_MAX_DRAFTING_STREAMS ||
            std::any_of(streams.begin(), streams.end(), is_longer) || most_to_replay() > 0) {
            return;
        }
        // In a second micro-batch, a draft could push cells out of a sliding window.
        const int32_t rows = std::min<int>(PYLLAMA_MAX_DRAFT_BATCH, llama_n_ubatch(context.raw));
        for (Stream & stream : streams) {
            const Sequence & held = cache.sequences[stream.run.seq];
            // A round samples one token more than it accepts.
            const int32_t room = std::min({rows / int32_t(streams.size()),
                                           stream.given.limit - int32_t(stream.drawn.size()),
                                           context.max_length - held.length()}) - 1;
            if (room <= 0 || !stream.takes_own_drafts() || !held.replayable()) continue;
            const std::vector<llama_token> draft = stream.sampler().draft(
                {held.tokens, stream.tokens[0], size_t(room), streams.size(),
                 [&](llama_token token) { return pauses(stream, token); }});
            stream.tokens.insert(stream.tokens.end(), draft.begin(), draft.end());
            stream.run.drafted = draft.size();
            stream.run.count = stream.run.outputs = stream.tokens.size();
        }
    }

    // Samples one token for the stream. Returns whether the stream may draw another.
    bool draw(Stream & stream, int64_t index) {
        Sampler & sampler = stream.sampler();
        try {
            const float * const logits = context.logits.row(index);
            const llama_token token = sampler.sample(logits);
            sampler.report(logits, token);
            stream.drawn.push_back(token);
        } catch (const std::exception &) {
            sampler.failure = std::current_exception();  // the other streams go on
            stream.given.failed = true;
            return false;
        }
        return !pauses(stream, stream.drawn.back()) &&
               int32_t(stream.drawn.size()) < stream.given.limit;
    }

    // Samples after the run's last certain token, and on through its draft for as long as sampling
    // agrees with it. Then removes the rest of the draft, and sets up the stream's next run. `end`
    // is where the run ends in the batch. Each token is an ordinary draw, so a draft cannot change
    // the outcome.
    bool draw_through_draft(Stream & stream, int64_t end, const std::vector<uint8_t> & state) {
        const int32_t seq = stream.run.seq, drafted = stream.run.drafted;
        if (stream.drawn.empty()) stream.sampler().clear_reports();
        int32_t left = drafted;
        bool more = draw(stream, end - 1 - left);
        while (more && left > 0 && stream.drawn.back() == *(stream.tokens.end() - left)) {
            more = draw(stream, end - 1 - --left);
        }
        cache.remove_draft(seq, cache.sequences[seq].length() - left, state);
        context.drafted_tokens += drafted;
        context.accepted_tokens += drafted - left;
        if (!more) return false;
        stream.run = {seq, -1, 1, 1, stream.given.sampler};
        stream.tokens = {stream.drawn.back()};
        // A caller that makes the guesses will have new ones.
        return drafted == 0 || (stream.given.drafted == 0 &&
                                stream.sampler().drafts != PYLLAMA_OFFERED_DRAFTS);
    }

    Context & context;
    Cache & cache;
    std::vector<Stream> & streams;
    const pyllama_flag * const abort;
    const bool all_sample;  // every run has a sampler
};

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
    context.last_step.sampled.assign(n_runs, {});
    std::vector<Stream> streams;
    for (size_t i = 0; i < n_runs; tokens += runs[i++].count) {
        streams.push_back(
            {runs[i], context.last_step.sampled[i], runs[i], {tokens, tokens + runs[i].count}});
    }

    Step step(context, streams, abort);
    bool more = step.round();
    try {
        auto before = started;
        for (int rounds = 1; more; rounds++) {
            const auto now = steady_clock::now();
            // How long the step will have taken after one more round as long as the last.
            const auto after_next = (now - started) + (now - before);
            const bool time_is_up =
                after_next > LONGEST_STEP || (rounds >= FEW_ROUNDS && after_next > worthwhile);
            // A replay shares its batch with the next token, whatever the time.
            if (time_is_up && step.most_to_replay() == 0) break;
            before = now;
            more = step.round();
        }
        step.replay();
    } catch (const PythonError &) {
        // The tokens drawn so far must reach the caller. Its next step will meet the same error.
    }

    for (const Stream & stream : streams) {
        stream.given.sampled = stream.drawn.data();
        stream.given.n_sampled = stream.drawn.size();
    }
    // A context that moves from thread to thread would leave an idle OpenMP team on each, and idle
    // teams slow the others down.
    const auto thread = std::this_thread::get_id();
    if (std::exchange(context.last_step.thread, thread) != thread) openmp::release_team();
    context.last_step.ended = steady_clock::now();
}
