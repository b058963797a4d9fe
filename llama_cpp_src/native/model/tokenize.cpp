// Text to tokens and back.
//
// llama.cpp's tokenizers fail on two kinds of long text. A long unbroken run, such as 30,000
// letters, overflows the stack, so such a text is tokenized on a thread with a larger one. And many
// special tokens take quadratic time, so such a text is tokenized in parts (cut_points.h).
#include "guard/guard.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "guard/python_error.h"
#include "model/model.h"

namespace pyllama {
namespace {

// Several tokenizers match with std::regex, which recurses once per character of a match and takes
// about 320 bytes of stack each time. These limits are on a run's length in bytes.
constexpr size_t MAX_RUN = 1'000'000;
constexpr size_t MAX_QUADRATIC_RUN = 4096;  // for patterns that rescan a run from each character
constexpr size_t RUN_FOR_ANY_STACK = 128;   // a run this short needs no thread of its own
constexpr size_t STACK_PER_BYTE = 1024, STACK_BASE = 1 << 20;

constexpr size_t POINTS_PER_PART = 64;

// The length of the white-space character at the start of `text`, or 0.
size_t space_length(std::string_view text) {
    static constexpr std::string_view WIDE[] = {
        "\u0085", "\u00a0", "\u1680", "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005",
        "\u2006", "\u2007", "\u2008", "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f",
        "\u3000"};
    const unsigned char first = text[0];
    if (first == 0xc2 || (first >= 0xe1 && first <= 0xe3)) {
        for (const std::string_view space : WIDE) {
            if (text.substr(0, space.size()) == space) return space.size();
        }
    }
    return first == ' ' || (first >= '\t' && first <= '\r');
}

// The longest run of each class of characters in a text, in bytes. One match of a tokenizer's
// pattern spans two runs at most.
struct Runs {
    size_t word = 0, space = 0, digits = 0;
};

Runs longest_runs(std::string_view text, bool space_joins_words) {
    Runs longest, run;
    while (!text.empty()) {
        const size_t space = space_length(text), step = std::max<size_t>(space, 1);
        // Some patterns match wide spaces as part of a word, and slashes as part of a run of line
        // ends.
        const bool in_word = space != 1 || (space_joins_words && text[0] == ' ');
        const bool in_space = space > 0 || (run.space > 0 && text[0] == '/');
        run.word = in_word ? run.word + step : 0;
        run.space = in_space ? run.space + step : 0;
        run.digits = text[0] >= '0' && text[0] <= '9' ? run.digits + 1 : 0;
        longest = {std::max(longest.word, run.word), std::max(longest.space, run.space),
                   std::max(longest.digits, run.digits)};
        text.remove_prefix(step);
    }
    return longest;
}

void limit_run(size_t run, size_t limit, const char * what) {
    if (run <= limit) return;
    throw PythonError("ValueError", "the text has an unbroken run of ", run, what,
                      ", and the limit is ", limit, "; break it up");
}

// Returns the length of the text's longest run. Throws if this model's tokenizer cannot take it.
size_t checked_run(const Model & model, std::string_view text) {
    if (text.size() <= RUN_FOR_ANY_STACK) return text.size();
    const std::string patterns = model.metadata("tokenizer.ggml.pre");
    const Runs runs = longest_runs(text, patterns == "exaone-moe");
    if (patterns == "deepseek-llm") limit_run(runs.space, MAX_QUADRATIC_RUN, " spaces");
    if (patterns == "superbpe" || patterns == "tekken-num3") {
        limit_run(runs.digits, MAX_QUADRATIC_RUN, " digits");
    }
    const size_t run = std::max(runs.word, runs.space);
    limit_run(run, MAX_RUN, " bytes");
    return run;
}

// Gives llama.cpp the text in parts of POINTS_PER_PART cut points. The cut point that ends one part
// also starts the next, and its tokens are dropped the second time. That way llama.cpp strips white
// space around it, and adds a space after it, just as it would in the whole text.
int32_t tokenize_in_parts(const Model & model, std::string_view text, llama_token * tokens,
                          int32_t capacity, bool add_special, bool parse_special) {
    const auto points = text.size() > POINTS_PER_PART
        ? model.cut_points.find(text, parse_special) : std::vector<std::string_view>();
    if (points.size() <= POINTS_PER_PART) {
        return llama_tokenize(model.vocab, text.data(), text.size(), tokens, capacity, add_special,
                              parse_special);
    }
    const auto tokenize = [&](std::string_view part, bool with_special = false) {
        std::vector<llama_token> result;
        for (int32_t count = -int32_t(part.size() + 8); count < 0;) {
            result.resize(-count);
            count = llama_tokenize(model.vocab, part.data(), part.size(), result.data(), -count,
                                   with_special, parse_special);
            if (count >= 0) result.resize(count);
        }
        return result;
    };
    // The tokens that llama.cpp adds around any text: BOS, EOS, both or neither.
    const auto added = tokenize("", add_special);
    const bool adds_bos =
        added.size() == 2 || (!added.empty() && llama_vocab_get_add_bos(model.vocab));
    std::vector<llama_token> all(added.begin(), added.begin() + adds_bos);
    std::string_view shared = text.substr(0, 0);
    const auto append_up_to = [&](std::string_view last) {
        const auto part = tokenize({shared.data(), last.data() - shared.data() + last.size()});
        const size_t repeated = std::min(tokenize(shared).size(), part.size());
        all.insert(all.end(), part.begin() + repeated, part.end());
        shared = last;
    };
    for (size_t index = POINTS_PER_PART; index < points.size(); index += POINTS_PER_PART) {
        append_up_to(points[index]);
    }
    append_up_to(text.substr(text.size()));
    all.insert(all.end(), added.begin() + adds_bos, added.end());
    if (all.size() > size_t(capacity)) return -int32_t(all.size());
    return std::copy(all.begin(), all.end(), tokens) - tokens;
}

void run_with_stack(size_t size, const std::function<void()> & work) {
    struct Job {
        const std::function<void()> & work;
        std::exception_ptr error;
    } job{work, nullptr};
    const auto run = [](void * data) -> void * {
        Job & job = *static_cast<Job *>(data);
        assertions_throw = true;
        try {
            job.work();
        } catch (...) {
            job.error = std::current_exception();
        }
        return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size / STACK_BASE * STACK_BASE + STACK_BASE);
    pthread_t thread;
    const int failure = pthread_create(&thread, &attributes, run, &job);
    pthread_attr_destroy(&attributes);
    if (failure) {
        throw PythonError("MemoryError", "no room for the ", size >> 20, " MB stack that "
                          "tokenizing this text needs; break its longest run with white space");
    }
    pthread_join(thread, nullptr);
    if (job.error) std::rethrow_exception(job.error);
}

}  // namespace
}  // namespace pyllama

using namespace pyllama;

int32_t pyllama_tokenize(const pyllama_model * model, const char * text, int32_t length,
                         llama_token * tokens, int32_t capacity, bool add_special,
                         bool parse_special) {
    if (model->n_vocab == 0) throw PythonError("ValueError", "this model has no vocabulary");
    const size_t run = checked_run(model_of(model), {text, size_t(length)});
    int32_t count = 0;
    const auto work = [&] {
        count = tokenize_in_parts(model_of(model), {text, size_t(length)}, tokens, capacity,
                                  add_special, parse_special);
    };
    if (run <= RUN_FOR_ANY_STACK) {
        work();
    } else {
        run_with_stack(STACK_BASE + run * STACK_PER_BYTE, work);
    }
    return count;
}

int64_t pyllama_detokenize(const pyllama_model * model, const llama_token * tokens, size_t count,
                           char * text, size_t capacity, bool special) {
    const Vocabulary & vocabulary = model_of(model).vocabulary;
    size_t size = 0;
    for (const llama_token * token = tokens; token < tokens + count; token++) {
        vocabulary.check(*token);
        const std::string_view piece = special ? vocabulary.piece(*token) : vocabulary.text(*token);
        if (size + piece.size() <= capacity) std::memcpy(text + size, piece.data(), piece.size());
        size += piece.size();
    }
    return size <= capacity ? int64_t(size) : -int64_t(size);
}

void pyllama_model_token_attributes(const pyllama_model * model, int32_t * attributes) {
    const Vocabulary & vocabulary = model_of(model).vocabulary;
    for (llama_token token = 0; token < vocabulary.size; token++) {
        attributes[token] = llama_vocab_get_attr(vocabulary.vocab, token) |
                            (vocabulary.ends_generation(token) ? INT32_MIN : 0);
    }
}
