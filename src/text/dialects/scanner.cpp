#include "text/dialects/scanner.h"

#include <utility>

namespace quern {

void Scanner::append(std::string_view text, bool last) {
    buffer_.erase(0, std::exchange(taken_, 0)).append(text);
    last_ = last;
}

std::string_view Scanner::take(size_t size) {
    const std::string_view taken = rest().substr(0, size);
    taken_ += taken.size();
    return taken;
}

Match Scanner::match(std::string_view pattern) const {
    constexpr size_t longest_part = 256;
    Match found;
    for (size_t i = 0; i < pattern.size(); ++i) {
        const std::string_view part = rest().substr(found.size, longest_part);
        size_t length = part.empty() ? part.npos : 1;
        if (pattern[i] == ' ') length = part.find_first_not_of(" \t\r\n");
        if (pattern[i] == '*') length = part.find_first_of(std::string{pattern[i + 1], '\n'});
        if (length == part.npos) return {part.size() < longest_part ? Match::Result::undecided : Match::Result::no};
        if (pattern[i] == '*') found.captured = part.substr(0, length);
        if (pattern[i] == '*' ? length == 0 : pattern[i] != ' ' && part[0] != pattern[i]) return {};
        found.size += length;
    }
    found.result = Match::Result::yes;
    return found;
}

Match Scanner::sees(std::string_view pattern) const {
    const Match found = match(pattern);
    return last_ && found.undecided() ? Match{} : found;
}

void Scanner::emit(OutputEvent::Kind kind, std::string_view text) {
    const bool joins = kind != OutputEvent::Kind::call_start && kind != OutputEvent::Kind::call_end;
    if (joins && text.empty()) return;
    if (!joins || events_.empty() || events_.back().kind != kind) events_.push_back({kind});
    events_.back().text += text;
}

std::vector<OutputEvent> Scanner::take_events() {
    return std::exchange(events_, {});
}

}  // namespace quern
