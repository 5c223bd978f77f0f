#include "base/terminal_text.h"

#include <fmt/core.h>

#include <bit>

namespace quern {
namespace {

/// Of the UTF-8 character that starts the text, or 0 if its bytes do not make one.
size_t character_size(std::string_view text) {
    const auto ones = [&](size_t index) { return std::countl_one(static_cast<unsigned char>(text[index])); };
    const auto size = static_cast<size_t>(ones(0));
    if (size == 0) return 1;
    if (size == 1 || size > 4 || size > text.size()) return 0;
    for (size_t index = 1; index < size; ++index) {
        if (ones(index) != 1) return 0;
    }
    return size;
}

/// Beside ASCII's there are U+0080 to U+009F, of which U+009B starts a sequence just as ESC [ does.
bool is_control(std::string_view character) {
    return character < " " || (character >= "\x7f" && character < "\xc2\xa0");
}

std::string escaped(std::string_view text, std::string_view kept) {
    std::string shown;
    while (!text.empty()) {
        const size_t size = character_size(text);
        const std::string_view character = text.substr(0, size == 0 ? 1 : size);
        text.remove_prefix(character.size());
        if (size > 0 && (!is_control(character) || kept.find(character) != kept.npos)) {
            shown += character;
            continue;
        }
        for (const unsigned char byte : character) shown += fmt::format("\\x{:02x}", byte);
    }
    return shown;
}

}  // namespace

std::string escape_controls(std::string_view text) {
    return escaped(text, "");
}

std::string escape_controls_in_lines(std::string_view text) {
    return escaped(text, "\n\t");
}

}  // namespace quern
