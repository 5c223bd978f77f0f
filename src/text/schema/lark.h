#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace quern::schema {

/// The keyword under which a string's schema holds a recursive grammar, as text.
inline constexpr const char* lark_keyword = "x-lark";

/// A grammar in Backus-Naur form, whose terminals are regular expressions. Rule 0 is the start.
struct Productions {
    struct Symbol {
        int32_t index = 0;
        bool is_rule = false;

        auto operator<=>(const Symbol&) const = default;
    };
    using Alternative = std::vector<Symbol>;

    /// Each is anchored at both ends.
    std::vector<std::string> patterns;
    std::vector<std::vector<Alternative>> rules;

    /// Then it is nothing but its one pattern.
    bool is_regular() const { return rules.size() == 1; }
};

/// Reads Lark's notation, in which OpenAI's custom tools state their input. Whatever uses no recursive rule is written
/// out as one terminal. Throws Unenforceable for a flag, a directive other than `%import common`, or a grammar that is
/// too large.
Productions read_lark(std::string_view grammar);

}  // namespace quern::schema
