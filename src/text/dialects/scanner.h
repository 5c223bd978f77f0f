#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/output_parser.h"

namespace quern {

struct Match {
    enum class Result : uint8_t { no, undecided, yes };

    Result result = Result::no;
    size_t size = 0;
    std::string_view captured;

    bool yes() const { return result == Result::yes; }
    bool undecided() const { return result == Result::undecided; }
};

/// The text of a reply that has come and has not been parsed yet, and the events of what has.
class Scanner {
public:
    /// `last`: no more will come.
    void append(std::string_view text, bool last);
    std::string_view rest() const { return std::string_view(buffer_).substr(taken_); }
    std::string_view take(size_t size);
    /// Takes at least one byte, and then all up to one of these.
    std::string_view take_until(std::string_view bytes) { return take(rest().find_first_of(bytes, 1)); }

    /// Whether the rest starts with a pattern. There, a space stands for any white space, and * for a name that runs up
    /// to the next character. Both are bounded, so that little text is ever held back.
    Match match(std::string_view pattern) const;
    /// The same, but decided once no more text will come.
    Match sees(std::string_view pattern) const;
    bool is_last() const { return last_; }

    void emit(OutputEvent::Kind kind, std::string_view text = {});
    std::vector<OutputEvent> take_events();

private:
    std::string buffer_;
    size_t taken_ = 0;
    bool last_ = false;
    std::vector<OutputEvent> events_;
};

}  // namespace quern
