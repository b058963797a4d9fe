#include "speculation/lookup.h"

#include <algorithm>

namespace pyllama {
namespace {

constexpr size_t LONGEST_REPEAT = 128;  // a search ends at the first repeat that is this long
// After a repeat of this many tokens, the next is as likely to be right as wrong.
constexpr float EVEN_ODDS = 2;

}  // namespace

std::vector<pyllama_guess> look_up(const std::vector<llama_token> & text, llama_token last,
                                   size_t count) {
    const size_t size = text.size();
    size_t longest = 0, next = 0;  // of the longest repeats, the latest is followed by text[next]
    for (size_t at = size; at-- > 0 && longest < LONGEST_REPEAT;) {
        if (text[at] != last) continue;
        size_t length = 1;
        const size_t most = std::min(at + 1, LONGEST_REPEAT);
        while (length < most && text[at - length] == text[size - length]) length++;
        if (length > longest) longest = length, next = at + 1;
    }
    std::vector<pyllama_guess> guesses;
    for (; longest > 0 && guesses.size() < count; next++, longest++) {
        // A repeat that reaches the end of the text goes on into its own guesses, as a loop does.
        const llama_token token =
            next < size ? text[next] : next == size ? last : guesses[next - size - 1].token;
        if (token < 0) break;  // a picture, which the model cannot write
        guesses.push_back({token, longest / (longest + EVEN_ODDS)});
    }
    return guesses;
}

}  // namespace pyllama
