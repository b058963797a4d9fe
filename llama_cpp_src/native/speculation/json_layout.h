// Learns from the JSON written so far where the model puts white space. After `{"a": 1, "b":`, for
// example, it expects one space, because that is what followed the previous colon. Its answers are
// used only for guesses, so text that is not JSON does no harm.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace pyllama {

class JsonLayout {
public:
    static bool is_space(char byte) { return byte == ' ' || byte == '\n' || byte == '\t'; }

    void push(char byte) {
        if (in_string) {
            in_string = escaped || byte != '"';
            escaped = !escaped && byte == '\\';
            return;
        }
        if (is_space(byte)) return gap.push_back(byte);
        if (last == ':') after_colon = gap;
        if (last == ',') after_comma = gap;
        if (opens(last)) indents.push_back(gap);
        if (closes(byte) && !indents.empty()) indents.pop_back();
        in_string = byte == '"';
        last = byte;
        gap.clear();
    }

    // The byte to expect when the grammar allows only `next` or white space before it.
    std::optional<char> towards(char next) const {
        const std::optional<std::string> usual = gap_before(next);
        if (!usual || in_string) return {};
        const bool begun = usual->size() > gap.size() && usual->compare(0, gap.size(), gap) == 0;
        return begun ? (*usual)[gap.size()] : next;
    }

    bool inside_string() const { return in_string; }

private:
    static bool opens(char byte) { return byte == '{' || byte == '['; }
    static bool closes(char byte) { return byte == '}' || byte == ']'; }

    // The white space that the model is expected to put between `last` and `next`.
    std::optional<std::string> gap_before(char next) const {
        if (last == ':') return after_colon;
        if (indents.empty()) return {};  // no style has been shown yet
        const std::string & indent = indents.back();
        const bool on_lines = indent.substr(0, 1) == "\n";
        if (opens(last)) {
            if (!on_lines) return indent;
            return indents.front().empty() ? indent : indent + indents.front().substr(1);
        }
        if (last == ',') return on_lines ? indent : after_comma.value_or(after_colon);
        if (!closes(next)) return "";
        return !on_lines ? indent : indents.size() > 1 ? indents[indents.size() - 2] : "\n";
    }

    bool in_string = false, escaped = false;
    char last = 0;    // the last byte outside a string that was not white space
    std::string gap;  // the white space since `last`
    std::string after_colon = " ";
    std::optional<std::string> after_comma;
    std::vector<std::string> indents;  // the white space after each bracket that is still open
};

}  // namespace pyllama
