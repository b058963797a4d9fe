#include "context/media_table.h"

#include <algorithm>

#include "guard/python_error.h"

namespace pyllama {

MediaTable::Tokens MediaTable::keep_only(const std::unordered_set<llama_token> & ids) {
    Tokens kept;
    for (auto each = by_id.begin(); each != by_id.end();) {
        if (ids.count(each->first)) {
            kept.push_back(each++->first);
        } else {
            each = by_id.erase(each);
        }
    }
    return kept;
}

const pyllama_media & MediaTable::chunk_at(const llama_token * tokens, size_t count) const {
    const pyllama_media & media = *by_id.at(*tokens);
    if (count < size_t(media.count) ||
        std::count(tokens, tokens + media.count, media.id) != media.count) {
        throw PythonError("ValueError", "these tokens have only some of the ", media.count,
                          " that a picture's tile takes; give all of them, or none");
    }
    return media;
}

int32_t MediaTable::round_down(const llama_token * tokens, int32_t length) const {
    if (length == 0 || !is_media(tokens[length - 1])) return length;
    int32_t start = length - 1;
    while (start > 0 && tokens[start - 1] == tokens[start]) start--;
    return length - (length - start) % by_id.at(tokens[start])->count;
}

void MediaTable::check_cut(const Tokens & tokens, int32_t length) const {
    if (size_t(length) >= tokens.size()) return;
    if (const int32_t start = round_down(tokens.data(), length); start != length) {
        throw PythonError("ValueError", "index ", length, " is inside a picture's tile; cut at ",
                          start, " or ", start + by_id.at(tokens[start])->count);
    }
}

llama_pos MediaTable::position(const Tokens & tokens, int32_t index) const {
    llama_pos position = index;
    const int32_t stop = by_id.empty() ? 0 : std::min<size_t>(index, tokens.size());
    for (int32_t at = 0; at < stop; at++) {
        if (!is_media(tokens[at])) continue;
        const pyllama_media & media = *by_id.at(tokens[at]);
        position -= media.count - media.n_positions;
        at += media.count - 1;
    }
    return position;
}

int32_t MediaTable::length(const Tokens & tokens, llama_pos last) const {
    int32_t lag = 0;  // how far positions have fallen behind indices
    const int32_t stop = by_id.empty() ? 0 : tokens.size();
    for (int32_t at = 0; at < stop && at - lag <= last; at++) {
        if (!is_media(tokens[at])) continue;
        const pyllama_media & media = *by_id.at(tokens[at]);
        if (last < at - lag + media.last_position) break;  // the cache has only part of the chunk
        if (last < at - lag + media.n_positions) return at + media.count;
        lag += media.count - media.n_positions;
        at += media.count - 1;
    }
    return last + 1 + lag;
}

}  // namespace pyllama
