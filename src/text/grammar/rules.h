#pragma once

#include <bitset>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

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

/// The rules have passed their limit of size.
class GrammarTooLarge : public Error {
public:
    using Error::Error;
};

/// A context-free grammar over bytes, without left recursion. Parts that would be huge if written out, such as members
/// in any order, are machines whose rules are made only when a reply reaches them.
class Rules {
public:
    /// A machine's state, in whatever numbers the machine likes.
    using Key = std::vector<int32_t>;
    /// Gives the rule of another state of the same machine.
    using Next = std::function<Sequence(Key)>;
    /// Gives a state's alternatives. From every state that it names, some text must lead to the end.
    using Expand = std::function<std::vector<Sequence>(const Key&, const Next&)>;

    /// An ascending key that holds this number too.
    static Key with(Key key, int32_t number);

    Rules();
    Rules(const Rules&) = delete;
    Rules& operator=(const Rules&) = delete;

    /// A rule with no alternatives yet.
    Symbol declare();
    void add(Symbol rule, Sequence alternative);

    Sequence any_of(const std::vector<Sequence>& alternatives);
    static Sequence literal(std::string_view bytes);
    Sequence characters(std::vector<CodeRange> ranges, bool negated = false);
    Sequence repeat(const Sequence& item, int32_t least, int32_t most);
    /// One of these texts. They share their beginnings, so a long list costs no more than a short one.
    Sequence one_of_words(std::vector<std::string> words);
    Symbol byte_set(const ByteSet& set);
    /// Some text fits the machine if some fits `needs`.
    Sequence machine(Key start, Expand expand, Sequence needs = {});

    /// For machines: `rest` if some text fits `needs`, and otherwise a rule that none fits.
    Sequence if_fertile(const Sequence& needs, const Sequence& rest) { return is_barren(needs) ? any_of({}) : rest; }

    /// Drops the alternatives that no text fits, so that a reply cannot walk into a dead end. After this, only machines
    /// add rules.
    void finish();
    const std::vector<Sequence>& alternatives_of(Symbol rule);
    bool is_defined(Symbol rule) const { return !rules_[rule.index].alternatives.empty(); }
    size_t symbols() const { return symbols_; }

    std::vector<ByteSet> sets;  ///< the first 256 are the single bytes
    Symbol root;

private:
    struct Machine {
        Expand expand;
        std::map<Key, Symbol> states;
    };
    struct Rule {
        std::vector<Sequence> alternatives;
        bool barren = false;  ///< no text fits it
        /// Both are set while the rule waits to be expanded.
        Machine* machine = nullptr;
        const Key* key = nullptr;
    };

    void add_range(Symbol rule, char32_t first, char32_t last);
    Sequence state_of(Machine& machine, Key key);
    bool is_barren(const Sequence& symbols) const;
    /// Says that a rule has all its alternatives.
    Sequence closed(Symbol rule);

    std::deque<Rule> rules_;
    std::deque<Machine> machines_;
    size_t symbols_ = 0;
    bool finished_ = false;
};

inline Sequence text(std::string_view bytes) {
    return Rules::literal(bytes);
}

/// Returns the text's `root`.
Sequence add_gbnf(Rules& rules, std::string_view text);

}  // namespace quern::grammar
