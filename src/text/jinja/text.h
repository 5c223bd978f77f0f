#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat_template.h"

namespace quern::jinja {

/// A string that knows which of its bytes came from the request, through every operation on it.
struct Text {
    std::string bytes;
    std::vector<OriginSpan> spans;

    Text() = default;
    explicit Text(std::string literal) : bytes(std::move(literal)) {}

    Text& operator+=(std::string_view literal) {
        bytes += literal;
        return *this;
    }
    Text& operator+=(const Text& other);
    Text slice(size_t begin, size_t end) const;
    /// `changed` in place of these bytes. If any of them came from the request, all of it counts so.
    Text rewritten(std::string changed) const;
    /// The byte at which each character starts, and then the size.
    std::vector<size_t> character_starts() const;
};

/// As Python's str.isspace.
bool is_space(char32_t code);

/// As Python's strip methods. Null `characters` means white space.
Text strip(const Text& text, bool left, bool right, const std::string* characters = nullptr);

}  // namespace quern::jinja
