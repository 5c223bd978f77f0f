// Lark's users write for parsers that work from the bottom up, and ours works from the top down. It cannot take
// `sum: sum "+" term | term`, so Paull's algorithm removes left recursion. And for `sum: term "+" sum | term` it would
// double its stacks at each level of nesting, so common beginnings are factored out.

#include "text/schema/context_free.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace quern::schema {
namespace {

class TopDownRewriter {
public:
    explicit TopDownRewriter(ContextFree& grammar)
        : grammar_(grammar), rules_(grammar.rules), may_be_empty_(rules_.size()) {}

    void remove_left_recursion() {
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

    void factor_beginnings() {
        const auto given = static_cast<int32_t>(rules_.size());
        for (int32_t rule = 0; rule < std::ssize(rules_); ++rule) {
            // Expanding in the new rules too would never end for some grammars.
            for (int32_t count = 0; rule < given && count < most_expansions && expand_an_overlap(rule); ++count) {
            }
            factor(rule);
        }
    }

private:
    using Symbol = Productions::Symbol;
    using Alternative = Productions::Alternative;

    /// In symbols visited: some milliseconds.
    static constexpr size_t most_steps = 2'000'000;
    static constexpr int32_t most_expansions = 32;

    void spend(size_t steps) {
        if ((steps_ += steps) > most_steps) throw Unenforceable("it is too large");
    }

    bool may_be_empty(Symbol symbol) const {
        return symbol.is_rule ? may_be_empty_[symbol.index] : grammar_.terminals[symbol.index]->states.front().accepts;
    }

    bool may_be_empty(const Alternative& alternative) const {
        return std::ranges::all_of(alternative, [&](Symbol symbol) { return may_be_empty(symbol); });
    }

    /// The alternative, with each way of writing out the rule that it starts with.
    std::vector<Alternative> expansions_of(const Alternative& alternative) {
        std::vector<Alternative> expansions = rules_[alternative.front().index];
        for (Alternative& expanded : expansions) {
            expanded.insert(expanded.end(), alternative.begin() + 1, alternative.end());
            spend(16 * expanded.size());
        }
        return expansions;
    }

    void find_empty_rules() {
        may_be_empty_.resize(rules_.size());
        for (bool found = true; std::exchange(found, false);) {
            for (size_t rule = 0; rule < rules_.size(); ++rule) {
                for (const Alternative& alternative : rules_[rule]) {
                    spend(alternative.size() + 1);
                    if (may_be_empty_[rule] || !may_be_empty(alternative)) continue;
                    may_be_empty_[rule] = found = true;
                }
            }
        }
    }

    /// Whether the rule `from` can begin with one of `wanted`. A rule that ends in itself is a loop, which does not
    /// deepen the parser's stack.
    bool can_start_with(int32_t from, const std::set<Symbol>& wanted) {
        spend(rules_.size() / 64);
        std::vector<bool> seen(rules_.size());
        for (std::vector<int32_t> pending{from}; !pending.empty();) {
            const int32_t user = pending.back();
            pending.pop_back();
            for (const Alternative& alternative : rules_[user]) {
                for (const Symbol& symbol : alternative) {
                    spend(1);
                    const bool loops = symbol.index == user && &symbol == &alternative.back();
                    if (wanted.contains(symbol) && !(symbol.is_rule && loops)) return true;
                    if (symbol.is_rule && !loops && !seen[symbol.index]) {
                        seen[symbol.index] = true;
                        pending.push_back(symbol.index);
                    }
                    if (!may_be_empty(symbol)) break;
                }
            }
        }
        return false;
    }

    bool starts_with_itself(int32_t rule) { return can_start_with(rule, {Symbol{rule, true}}); }

    /// Afterwards, the rule reaches itself only directly or through later rules.
    void expand_earlier_rules(int32_t rule) {
        for (std::vector<Alternative> pending = std::exchange(rules_[rule], {}); !pending.empty();) {
            Alternative alternative = std::move(pending.back());
            pending.pop_back();
            const Symbol first = alternative.empty() ? Symbol() : alternative.front();
            if (!first.is_rule || first.index >= rule || !can_start_with(first.index, {Symbol{rule, true}})) {
                rules_[rule].push_back(std::move(alternative));
                continue;
            }
            for (Alternative& expanded : expansions_of(alternative)) pending.push_back(std::move(expanded));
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

    /// If one alternative starts with a rule that can start as another alternative does, writes that rule out.
    bool expand_an_overlap(int32_t rule) {
        std::vector<Alternative>& alternatives = rules_[rule];
        std::set<Symbol> firsts;
        for (const Alternative& one : alternatives) {
            if (!one.empty()) firsts.insert(one.front());
        }
        spend(alternatives.size());
        const auto overlaps = [&](const Alternative& one) {
            return !one.empty() && one.front().is_rule && one.front().index != rule &&
                   can_start_with(one.front().index, firsts);
        };
        const auto found = std::ranges::find_if(alternatives, overlaps);
        if (found == alternatives.end()) return false;
        const Alternative taken = std::move(*found);
        alternatives.erase(found);
        for (Alternative& expanded : expansions_of(taken)) alternatives.push_back(std::move(expanded));
        return true;
    }

    /// `a: x y | x z` becomes `a: x rest` and `rest: y | z`.
    void factor(int32_t rule) {
        std::vector<Alternative> factored;
        std::map<Symbol, std::vector<Alternative>> by_first;
        for (Alternative& alternative : rules_[rule]) {
            spend(alternative.size());
            (alternative.empty() ? factored : by_first[alternative.front()]).push_back(std::move(alternative));
        }
        for (auto& [first, alike] : by_first) {
            if (alike.size() == 1) {
                factored.push_back(std::move(alike.front()));
                continue;
            }
            for (Alternative& alternative : alike) alternative.erase(alternative.begin());
            factored.push_back({first, {static_cast<int32_t>(rules_.size()), true}});
            may_be_empty_.push_back(
                std::ranges::any_of(alike, [&](const Alternative& rest) { return may_be_empty(rest); }));
            rules_.push_back(std::move(alike));
        }
        rules_[rule] = std::move(factored);
    }

    const ContextFree& grammar_;
    std::vector<std::vector<Alternative>>& rules_;
    std::vector<bool> may_be_empty_;
    size_t steps_ = 0;
};

}  // namespace

ContextFree::ContextFree(const Productions& productions, std::vector<std::shared_ptr<const Dfa>> compiled_terminals)
    : terminals(std::move(compiled_terminals)), rules(productions.rules) {
    TopDownRewriter rewriter(*this);
    rewriter.remove_left_recursion();
    rewriter.factor_beginnings();
}

}  // namespace quern::schema
