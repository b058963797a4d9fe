// Text to tokens and back.
#include "guard.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "model.h"
#include "refusal.h"

namespace pyllama {
namespace {

// Several tokenizers match with std::regex, which recurses once per character of a match and takes
// about 320 bytes of stack each time. So text with a long run gets a thread with a stack to suit.
constexpr size_t MAX_RUN = 1'000'000;
constexpr size_t RUN_FOR_ANY_STACK = 128;
constexpr size_t STACK_PER_BYTE = 1024, STACK_BASE = 1 << 20;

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

// No pattern matches across two words, so the longest stretch of bytes that are all white space,
// or all not, bounds half a match. (One pattern also takes slashes among line ends.)
size_t longest_run(std::string_view text) {
    size_t longest = 0, run = 0;
    bool in_space = false;
    while (!text.empty()) {
        const size_t space = space_length(text), step = std::max<size_t>(space, 1);
        const bool is_space = space > 0 || (in_space && text[0] == '/');
        run = is_space == in_space ? run + step : step;
        in_space = is_space;
        longest = std::max(longest, run);
        text.remove_prefix(step);
    }
    return longest;
}

void run_with_stack(size_t size, const std::function<void()> & work) {
    struct Job {
        const std::function<void()> & work;
        std::exception_ptr error;
    } job{work, nullptr};
    const auto run = [](void * data) -> void * {
        Job & job = *static_cast<Job *>(data);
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
        throw Refusal("MemoryError", "no room for the ", size >> 20, " MB stack that tokenizing "
                      "this text needs; break its longest run with white space");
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
    if (model->n_vocab == 0) throw Refusal("ValueError", "this model has no vocabulary");
    const size_t run = longest_run({text, size_t(length)});
    if (run > MAX_RUN) {
        throw Refusal("ValueError", "the text has an unbroken run of ", run, " bytes, and the limit "
                      "is ", MAX_RUN, "; break it up, or tokenize it in parts");
    }
    int32_t count = 0;
    const auto work = [&] {
        count = llama_tokenize(model->vocab, text, length, tokens, capacity, add_special,
                               parse_special);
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
