#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace quern::schema {

using CodeRange = std::pair<char32_t, char32_t>;

/// A pattern or grammar is not regular, is not understood, or is too large. Whoever catches this relaxes the schema.
class Unenforceable : public Error {
public:
    using Error::Error;
};

/// A set of strings, as a deterministic automaton over code points. State 0 is the start.
struct Dfa {
    static constexpr size_t most_states = 65536;

    struct Edge {
        char32_t first;
        char32_t last;
        int32_t to;

        /// UTF-8 cannot spell a surrogate.
        bool is_writable() const { return first < 0xd800 || last > 0xdfff; }
    };
    struct State {
        bool accepts = false;
        std::vector<Edge> edges;  ///< disjoint and ascending; any other character is refused
    };

    std::vector<State> states{State{}};

    static Dfa of_any_text();
    static Dfa of_words(const std::vector<std::string>& words);

    /// Throws Unenforceable past `most_states`.
    int32_t add_state();
    bool matches(std::string_view text) const;
    /// For each state, the fewest characters that lead to acceptance; -1 if none do.
    std::vector<int32_t> distances() const;
    bool is_empty() const { return distances().front() < 0; }
};

Dfa intersection(const Dfa& a, const Dfa& b);
Dfa complement(Dfa language);

}  // namespace quern::schema
