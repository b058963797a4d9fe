// A grammar in Lark notation as a constraint, matched by llguidance. Its Python extension also
// exports a C API, which is called from here, so that no token needs the GIL.
#include "constraints/constraint.h"

#include <dlfcn.h>

#include <cmath>
#include <regex>

#include "guard/python_error.h"

namespace pyllama {
namespace {

// llguidance installs no header. The structs and functions below are those of this version, which
// pyproject.toml asks for too.
constexpr std::string_view KNOWN_VERSION = "llguidance@1.9.";
constexpr const char * REINSTALL = "; run: pip install 'llguidance>=1.9.1,<1.10'";
// llguidance's own limits allow a few milliseconds for a token, and an object with 800 optional
// properties exceeds them in mid-answer. With these, a token may take about half a second.
constexpr size_t MAX_ITEMS_IN_ROW = 200'000;  // an optional property takes four
constexpr size_t MAX_STEP_ITEMS = 10'000'000;
constexpr uint64_t STEP_LEXER_FUEL = 5'000'000;
// Each tool's schema was tried alone under the default limits, and a grammar holds all the tools.
constexpr size_t TIMES_DEFAULT_SIZE = 10;

struct TokenizerSettings {
    uint32_t n_tokens, ending;
    const uint32_t * lengths;
    const char * bytes;
    const char * json;
    bool tokenize_takes_text;
    void (*tokenize)();
    bool tokenize_greedily;
    const void * tokenize_data;
    const char * const * slices;
};

struct MatcherSettings {
    const void * tokenizer;
    uint32_t buffer_log_level, stderr_log_level;
    bool fast_forwards, backtracks;
    size_t max_items_in_row;
    uint64_t first_lexer_fuel, step_lexer_fuel;
    size_t max_step_items, max_lexer_states, max_grammar_size;
    bool precomputes_lexemes, verbose_errors;
};

class Api {
public:
    // The library is never closed, just as Python never unloads an extension.
    explicit Api(const char * path) {
        void * const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (!library) throw PythonError("ImportError", "cannot open ", path, REINSTALL);
        const char * (*version)();
        find(library, "llg_get_version", version);
        if (std::string_view(version()).substr(0, KNOWN_VERSION.size()) != KNOWN_VERSION) {
            throw PythonError("ImportError", "pyllama does not know the C API of ", version(),
                              REINSTALL);
        }
        find(library, "llg_new_tokenizer", new_tokenizer);
        find(library, "llg_free_tokenizer", free_tokenizer);
        find(library, "llg_constraint_init_set_defaults", set_defaults);
        find(library, "llg_new_matcher", new_matcher);
        find(library, "llg_clone_matcher", clone_matcher);
        find(library, "llg_free_matcher", free_matcher);
        find(library, "llg_matcher_compute_mask_into", compute_mask);
        find(library, "llg_matcher_consume_token", consume);
        find(library, "llg_matcher_get_error", error);
    }

    void * (*new_tokenizer)(const TokenizerSettings *, char * error, size_t error_size);
    void (*free_tokenizer)(void *);
    void (*set_defaults)(MatcherSettings *, const void * tokenizer);
    void * (*new_matcher)(const MatcherSettings *, const char * notation, const char * grammar);
    // A clone has a lexer of its own, so a failure in one matcher does not spread to the others.
    void * (*clone_matcher)(const void *);
    void (*free_matcher)(void *);
    int32_t (*compute_mask)(void *, uint32_t * mask_bits, size_t bytes);
    int32_t (*consume)(void *, uint32_t token);
    const char * (*error)(void *);

private:
    template <class Function> static void find(void * library, const char * name, Function & slot) {
        slot = reinterpret_cast<Function>(dlsym(library, name));
        if (!slot) throw PythonError("ImportError", "this llguidance lacks ", name, REINSTALL);
    }
};

using Owned = std::unique_ptr<void, void (*)(void *)>;

// llguidance is told of two more tokens than the vocabulary has. The first stands for every token
// that ends generation. The second is never generated. A grammar allows it at the places where a
// forbidden token should end the text (Constraint::ends_otherwise).
llama_token any_ending(const Vocabulary & vocabulary) { return vocabulary.size; }
llama_token otherwise_end(const Vocabulary & vocabulary) { return vocabulary.size + 1; }

// Describes the vocabulary to llguidance. A control token is given no text, so that a grammar can
// match it only by its id. llguidance gets no function to tokenize with, and therefore allows every
// sequence of tokens that spells a fixed text.
std::shared_ptr<void> new_tokenizer(const Api & api, const Vocabulary & vocabulary) {
    std::string bytes;
    std::vector<uint32_t> lengths;
    const auto add = [&](std::string_view text) {
        bytes += text;
        lengths.push_back(text.size());
    };
    for (llama_token token = 0; token < vocabulary.size; token++) {
        const std::string_view text = vocabulary.text(token);
        const bool marked = text.substr(0, 1) == "\xff";  // llguidance's sign of a control token
        add(marked || vocabulary.ends_generation(token) ? "" : text);
    }
    add("\xff<end>");
    add("\xff<otherwise_end>");
    TokenizerSettings settings{uint32_t(lengths.size()), uint32_t(any_ending(vocabulary)),
                               lengths.data(), bytes.data()};
    settings.tokenize_greedily = true;
    char error[256] = "";
    void * const tokenizer = api.new_tokenizer(&settings, error, sizeof error);
    if (!tokenizer) throw PythonError("GrammarError", "llguidance cannot read the tokens: ", error);
    return {tokenizer, api.free_tokenizer};
}

// Picks the cause out of llguidance's error report, whose rest quotes the grammar or its own state.
std::string_view cause_in(std::string_view report) {
    for (const char * rest : {"\n<non-verbose", " Enable '"}) {
        report = report.substr(0, report.find(rest));
    }
    const std::regex quoted_line(R"(\n +\d+ \| )");
    if (std::cmatch line; std::regex_search(report.data(), report.data() + report.size(), line,
                                            quoted_line)) {
        report = report.substr(0, line.position());
    }
    constexpr std::string_view lead = "failed to compile JSON schema: ";
    if (const size_t at = report.rfind(lead); at != report.npos) {
        report.remove_prefix(at + lead.size());
    }
    return report.substr(0, report.find_last_not_of('.') + 1);
}

// The part of a matcher that never changes, and that its clones share.
struct Compiled {
    const Api api;
    const Vocabulary & vocabulary;
    const std::string subject;
    const Owned start;  // a matcher at the start of the text, which is only ever cloned
};

class LarkMatcher : public Constraint {
public:
    LarkMatcher(std::shared_ptr<const Compiled> compiled, const void * original)
        : compiled(std::move(compiled)),
          api(this->compiled->api),
          vocabulary(this->compiled->vocabulary),
          matcher(api.clone_matcher(original), api.free_matcher) {}

    bool allows(llama_token token) {
        vocabulary.check(token);
        return bit(token) || (vocabulary.ends_generation(token) && bit(any_ending(vocabulary)));
    }

    bool ends_otherwise() override { return bit(otherwise_end(vocabulary)); }

    void mask(llama_token_data * candidates, size_t count) override {
        for (size_t i = 0; i < count; i++) {
            if (!allows(candidates[i].id)) candidates[i].logit = -INFINITY;
        }
    }

    void accept(llama_token token) override {
        if (!allows(token)) {
            throw PythonError("ValueError", "the ", compiled->subject, " does not allow token ",
                              token, " here; allowed() tells which tokens it does");
        }
        if (vocabulary.ends_generation(token)) return;
        mask_bits.clear();
        check(api.consume(matcher.get(), token));
    }

    void reset() override {
        matcher.reset(api.clone_matcher(compiled->start.get()));
        mask_bits.clear();
    }

    std::unique_ptr<Constraint> clone() const override {
        auto copy = std::make_unique<LarkMatcher>(compiled, matcher.get());
        copy->mask_bits = mask_bits;
        return copy;
    }

private:
    bool bit(llama_token token) {
        if (mask_bits.empty()) compute_mask();
        return mask_bits[token / 32] >> token % 32 & 1;
    }

    void compute_mask() {
        std::vector<uint32_t> computed(otherwise_end(vocabulary) / 32 + 1);
        check(api.compute_mask(matcher.get(), computed.data(), computed.size() * sizeof(uint32_t)));
        mask_bits = std::move(computed);
    }

    void check(int32_t status) {
        const char * const report = api.error(matcher.get());
        if (status == 0 && !report) return;
        throw PythonError("GrammarError", "the ", compiled->subject, " cannot be enforced: ",
                          cause_in(report ? report : "llguidance failed"),
                          ". Simplify that part of it, and check the result for it afterwards");
    }

    const std::shared_ptr<const Compiled> compiled;
    const Api & api;
    const Vocabulary & vocabulary;
    Owned matcher;
    // A bit for each token that is allowed next, or empty until that is needed. It is kept so that
    // drafting and sampling at one place compute it only once.
    std::vector<uint32_t> mask_bits;
};

}  // namespace

std::unique_ptr<Constraint> lark_constraint(const Vocabulary & vocabulary, const char * library,
                                            const char * lark, const char * subject) {
    const Api api(library);
    // Two threads may both build the tokenizer, which does no harm. A lock would be held for so
    // long that a forked child could inherit it.
    std::shared_ptr<void> tokenizer = std::atomic_load(&vocabulary.llguidance_tokenizer);
    if (!tokenizer) {
        tokenizer = new_tokenizer(api, vocabulary);
        std::atomic_store(&vocabulary.llguidance_tokenizer, tokenizer);
    }
    MatcherSettings settings{};
    api.set_defaults(&settings, tokenizer.get());
    settings.buffer_log_level = settings.stderr_log_level = 0;
    settings.max_items_in_row = MAX_ITEMS_IN_ROW;
    settings.max_step_items = MAX_STEP_ITEMS;
    settings.step_lexer_fuel = STEP_LEXER_FUEL;
    settings.first_lexer_fuel *= TIMES_DEFAULT_SIZE;
    settings.max_grammar_size *= TIMES_DEFAULT_SIZE;
    settings.verbose_errors = false;
    Owned start(api.new_matcher(&settings, "lark", lark), api.free_matcher);
    const std::shared_ptr<const Compiled> compiled(
        new Compiled{api, vocabulary, subject, std::move(start)});
    auto matcher = std::make_unique<LarkMatcher>(compiled, compiled->start.get());
    matcher->allows(0);  // some faults show only in the first mask
    return matcher;
}

}  // namespace pyllama
