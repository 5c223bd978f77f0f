#pragma once

#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

namespace quern {

/// A part of a URL with its %XX escapes undone.
inline std::string percent_decoded(std::string_view text) {
    std::string decoded;
    for (size_t at = 0; at < text.size(); ++at) {
        uint8_t byte = 0;
        const char* digits = text.data() + at + 1;
        const bool escaped =
            text[at] == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
        decoded += escaped ? static_cast<char>(byte) : text[at];
        at += escaped ? 2 : 0;
    }
    return decoded;
}

}  // namespace quern
