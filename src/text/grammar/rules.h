#pragma once

#include <bitset>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

namespace quern::grammar {

/// One byte out of a set, or a rule.
struct Symbol {
    int32_t index = 0;
    bool is_rule = false;

    bool operator==(const Symbol&) const = default;
};

using Sequence = std::vector<Symbol>;
using ByteSet = std::bitset<256>;
using CodeRange = std::pair<char32_t, char32_t>;

inline Sequence operator+(Sequence a, const Sequence& b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
}

inline constexpr int32_t unbounded = -1;
inline constexpr int32_t most_repetitions = 4096;

/// A context-free grammar over bytes, without left recursion. Building one past its limits is an Error.
class Rules {
public:
    Rules();

    /// A rule with no alternatives yet.
    Symbol declare();
    void add(Symbol rule, Sequence alternative);

    Sequence any_of(const std::vector<Sequence>& alternatives);
    static Sequence literal(std::string_view bytes);
    Sequence characters(std::vector<CodeRange> ranges, bool negated = false);
    Sequence repeat(const Sequence& item, int32_t least, int32_t most);
    /// Any text up to the first of some tags, and then what goes with that tag. A tag's only '<' is its first byte.
    Sequence until(const std::vector<std::pair<std::string_view, Sequence>>& endings);

    bool operator==(const Rules&) const = default;

    std::vector<ByteSet> sets;  ///< the first 256 are the single bytes
    std::vector<std::vector<Sequence>> alternatives;
    Symbol root;

private:
    Symbol byte_set(const ByteSet& set);
    void add_range(Symbol rule, char32_t first, char32_t last);

    size_t symbols_ = 0;
};

inline Sequence text(std::string_view bytes) {
    return Rules::literal(bytes);
}

/// Returns the text's `root`.
Sequence add_gbnf(Rules& rules, std::string_view text);

/// JSON that fits `schema`, whose references are into `root`.
Sequence add_schema(Rules& rules, const Json& schema, const Json& root);

}  // namespace quern::grammar
