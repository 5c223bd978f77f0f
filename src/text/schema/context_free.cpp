// Lark's users write `sum: sum "+" term | term`, which a parser that works from the top cannot take. Paull's algorithm
// removes such left recursion.

#include "text/schema/context_free.h"

#include <algorithm>
#include <utility>

namespace quern::schema {
namespace {

class LeftRecursion {
public:
    explicit LeftRecursion(ContextFree& grammar)
        : grammar_(grammar), rules_(grammar.rules), may_be_empty_(rules_.size()) {}

    void remove() {
        const auto given = static_cast<int32_t>(rules_.size());
        find_empty_rules();
        for (int32_t rule = 0; rule < given; ++rule) {
            if (!starts_with_itself(rule)) continue;
            expand_earlier_rules(rule);
            remove_direct(rule);
            find_empty_rules();
        }
        for (int32_t rule = 0; rule < std::ssize(rules_); ++rule) {
            if (starts_with_itself(rule)) throw Unenforceable("its left recursion cannot be removed");
        }
    }

private:
    using Symbol = Productions::Symbol;
    using Alternative = Productions::Alternative;

    /// In symbols visited: some milliseconds.
    static constexpr size_t most_steps = 2'000'000;

    void spend(size_t steps) {
        if ((steps_ += steps) > most_steps) throw Unenforceable("it is too large");
    }

    bool may_be_empty(Symbol symbol) const {
        return symbol.is_rule ? may_be_empty_[symbol.index] : grammar_.terminals[symbol.index]->states.front().accepts;
    }

    void find_empty_rules() {
        may_be_empty_.resize(rules_.size());
        for (bool found = true; std::exchange(found, false);) {
            for (size_t rule = 0; rule < rules_.size(); ++rule) {
                for (const Alternative& alternative : rules_[rule]) {
                    spend(alternative.size() + 1);
                    if (may_be_empty_[rule] ||
                        !std::ranges::all_of(alternative, [&](Symbol symbol) { return may_be_empty(symbol); }))
                        continue;
                    may_be_empty_[rule] = found = true;
                }
            }
        }
    }

    /// Whether `from` can begin with `rule`. A rule that ends in itself is a loop, which does not deepen the parser's
    /// stack.
    bool can_start_with(int32_t from, int32_t rule) {
        spend(rules_.size() / 64);
        std::vector<bool> seen(rules_.size());
        for (std::vector<int32_t> pending{from}; !pending.empty();) {
            const int32_t user = pending.back();
            pending.pop_back();
            for (const Alternative& alternative : rules_[user]) {
                for (const Symbol& symbol : alternative) {
                    spend(1);
                    const bool loops = symbol.index == user && &symbol == &alternative.back();
                    if (symbol.is_rule && !loops && !seen[symbol.index]) {
                        seen[symbol.index] = true;
                        pending.push_back(symbol.index);
                    }
                    if (!may_be_empty(symbol)) break;
                }
            }
        }
        return seen[rule];
    }

    bool starts_with_itself(int32_t rule) { return can_start_with(rule, rule); }

    /// Afterwards, the rule reaches itself only directly or through later rules.
    void expand_earlier_rules(int32_t rule) {
        for (std::vector<Alternative> pending = std::exchange(rules_[rule], {}); !pending.empty();) {
            Alternative alternative = std::move(pending.back());
            pending.pop_back();
            const Symbol first = alternative.empty() ? Symbol() : alternative.front();
            if (!first.is_rule || first.index >= rule || !can_start_with(first.index, rule)) {
                rules_[rule].push_back(std::move(alternative));
                continue;
            }
            for (Alternative expanded : rules_[first.index]) {
                expanded.insert(expanded.end(), alternative.begin() + 1, alternative.end());
                spend(16 * expanded.size());
                pending.push_back(std::move(expanded));
            }
        }
    }

    /// `a: a x | y` becomes `a: y tail` and `tail: x tail |`.
    void remove_direct(int32_t rule) {
        const Symbol tail{static_cast<int32_t>(rules_.size()), true};
        std::vector<Alternative> beginnings;
        std::vector<Alternative> continuations(1);
        for (Alternative alternative : rules_[rule]) {
            const bool continues = !alternative.empty() && alternative.front() == Symbol{rule, true};
            if (continues) alternative.erase(alternative.begin());
            alternative.push_back(tail);
            (continues ? continuations : beginnings).push_back(std::move(alternative));
        }
        if (continuations.size() == 1) return;
        rules_[rule] = std::move(beginnings);
        rules_.push_back(std::move(continuations));
    }

    const ContextFree& grammar_;
    std::vector<std::vector<Alternative>>& rules_;
    std::vector<bool> may_be_empty_;
    size_t steps_ = 0;
};

}  // namespace

ContextFree::ContextFree(const Productions& productions, std::vector<std::shared_ptr<const Dfa>> compiled_terminals)
    : terminals(std::move(compiled_terminals)), rules(productions.rules) {
    LeftRecursion(*this).remove();
}

}  // namespace quern::schema
