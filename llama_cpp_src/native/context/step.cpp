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
//
// There is one exception. A sampler with stages in Python is called from inside the round, while
// all the others wait. If that takes long, its stream sits out the rest of the step.
#include "guard/guard.h"

#include <algorithm>
#include <list>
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
// A stream that samples in Python keeps up with the others while it adds at most a tenth to a step.
constexpr int WORK_PER_PYTHON_DRAW = 10;

using Duration = steady_clock::duration;

// One of the caller's runs, as it stands in the round under way.
struct Stream {
    pyllama_run & given;
    std::vector<llama_token> & drawn;  // in the whole step
    pyllama_run run;
    std::vector<llama_token> tokens;    // those of `run`, which end with its draft
    std::vector<uint8_t> before_draft;  // a recurrent state, to go back to after a wrong draft
    Duration in_python{};               // the time that its draws have spent there

    Sampler & sampler() const { return sampler_of(given.sampler); }
    bool takes_own_drafts() const { return given.sampler && sampler().drafts != PYLLAMA_NO_DRAFTS; }
};

class Step {
public:
    Step(Context & context, std::list<Stream> given, const pyllama_flag * abort)
        : context(context), cache(context.cache), streams(std::move(given)), abort(abort),
          all_sample(std::all_of(streams.begin(), streams.end(),
                                 [](const Stream & each) { return each.given.sampler; })) {}

    // Runs one round. Returns whether another may follow.
    bool round() {
        add_drafts();
        std::vector<pyllama_run> runs;
        std::vector<llama_token> tokens;
        for (Stream & stream : streams) {
            if (stream.run.drafted) stream.before_draft = cache.state_before_draft(stream.run.seq);
            runs.push_back(stream.run);
            tokens.insert(tokens.end(), stream.tokens.begin(), stream.tokens.end());
        }
        context.decode(runs.data(), runs.size(), tokens.data(), abort);
        bool more = all_sample;
        int64_t end = 0;
        for (Stream & stream : streams) {
            end += stream.run.count;
            if (stream.run.sampler) more &= draw_through_draft(stream, end);
        }
        streams.remove_if([this](const Stream & each) {
            return each.in_python * WORK_PER_PYTHON_DRAW > native_time();
        });
        // If every stream goes to Python for each token anyway, more rounds would save nothing.
        const auto is_native = [](const Stream & each) { return !each.given.draw_in_python; };
        return more && std::any_of(streams.begin(), streams.end(), is_native) &&
               most_to_replay() <= PYLLAMA_MAX_DRAFT_BATCH;
    }

    Duration python_time() const { return in_python; }
    Duration native_time() const { return steady_clock::now() - started - in_python; }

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
    // enough, or has logits that the caller will look for by their place in it.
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

    llama_token draw_in_python(Stream & stream, int64_t index) {
        const auto called = steady_clock::now();
        llama_token token = LLAMA_TOKEN_NULL;
        Call::current()->with_python([&] {
            PyObject * function = reinterpret_cast<PyObject *>(stream.given.draw_in_python);
            PyObject * result = PyObject_CallFunction(function, "L", (long long) index);
            if (result) token = PyLong_AsLong(result);
            Py_XDECREF(result);
            return result != nullptr;
        });
        const Duration taken = steady_clock::now() - called;
        stream.in_python += taken;
        in_python += taken;
        return token;
    }

    // Samples one token for the stream. Returns whether the stream may draw another.
    bool draw(Stream & stream, int64_t index) {
        Sampler & sampler = stream.sampler();
        try {
            const llama_token token = stream.given.draw_in_python
                                          ? draw_in_python(stream, index)
                                          : sampler.sample(context.logits.row(index));
            if (token == LLAMA_TOKEN_NULL) return false;  // Python has the error
            sampler.report(context.logits.row(index), token);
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
    bool draw_through_draft(Stream & stream, int64_t end) {
        const int32_t seq = stream.run.seq, drafted = stream.run.drafted;
        if (stream.drawn.empty()) stream.sampler().clear_reports();
        int32_t left = drafted;
        bool more = draw(stream, end - 1 - left);
        while (more && left > 0 && stream.drawn.back() == *(stream.tokens.end() - left)) {
            more = draw(stream, end - 1 - --left);
        }
        const std::vector<uint8_t> state = std::exchange(stream.before_draft, {});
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
    std::list<Stream> streams;  // those that take part in the next round
    const pyllama_flag * const abort;
    const bool all_sample;  // every run has a sampler
    const steady_clock::time_point started = steady_clock::now();
    Duration in_python{};
};

}  // namespace
}  // namespace pyllama

using namespace pyllama;

void pyllama_step(pyllama_context * visible, pyllama_run * runs, size_t n_runs,
                  const llama_token * tokens, const pyllama_flag * abort) {
    Context & context = context_of(visible);
    const Duration since_last_step =
        std::min<Duration>(steady_clock::now() - context.last_step.ended, LONGEST_STEP);
    std::vector<std::vector<llama_token>> & sampled = context.last_step.sampled;
    sampled.assign(n_runs, {});
    std::list<Stream> streams;
    for (size_t i = 0; i < n_runs; tokens += runs[i++].count) {
        streams.push_back({runs[i], sampled[i], runs[i], {tokens, tokens + runs[i].count}});
    }

    Step step(context, std::move(streams), abort);
    bool more = step.round();
    try {
        Duration before{};
        for (int rounds = 1; more; rounds++) {
            const Duration now = step.native_time();
            // How long the step will have taken after one more round as long as the last.
            const Duration after_next = now + (now - before);
            const Duration worthwhile = (since_last_step + step.python_time()) * WORK_PER_RETURN;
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

    for (size_t i = 0; i < n_runs; i++) {
        runs[i].sampled = sampled[i].data();
        runs[i].n_sampled = sampled[i].size();
    }
    // A context that moves from thread to thread would leave an idle OpenMP team on each, and idle
    // teams slow the others down.
    const auto thread = std::this_thread::get_id();
    if (std::exchange(context.last_step.thread, thread) != thread) openmp::release_team();
    context.last_step.ended = steady_clock::now();
}
