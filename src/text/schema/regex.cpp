// A regular expression is parsed to a tree, built as Thompson's automaton, and made deterministic by subsets.

#include "text/schema/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <set>

#include "text/utf8.h"

namespace quern::schema {
namespace {

using Ranges = std::vector<CodeRange>;

constexpr int32_t deepest_group = 128;
constexpr int32_t no_limit = -1;
constexpr size_t most_nfa_states = 65536;
/// Visits of the states of the nondeterministic automaton: some tens of milliseconds.
constexpr size_t most_subset_steps = 2'000'000;

struct Expression {
    enum class Kind : uint8_t { sequence, choice, character, repetition, text_start, text_end };

    Kind kind = Kind::sequence;
    std::vector<Expression> parts;
    Ranges ranges;
    int32_t least = 0;
    int32_t most = no_limit;
};

Ranges all_but(Ranges ranges) {
    std::sort(ranges.begin(), ranges.end());
    Ranges others;
    char32_t next = 0;
    for (const auto& [first, last] : ranges) {
        if (first > next) others.emplace_back(next, first - 1);
        next = std::max<char32_t>(next, last + 1);
    }
    if (next <= utf8::last_code_point) others.emplace_back(next, utf8::last_code_point);
    return others;
}

Ranges only(char32_t code) {
    return {CodeRange(code, code)};
}

class RegexParser {
public:
    struct Lookahead {
        Expression expression;
        bool negated;
    };

    explicit RegexParser(std::string_view pattern) : rest_(pattern) {}

    /// Takes the lookaheads after a leading `^`, and that with them.
    std::vector<Lookahead> leading_lookaheads() {
        std::vector<Lookahead> found;
        if (rest_.starts_with("^(?=") || rest_.starts_with("^(?!"))
            accept("^");
        else
            return found;
        for (bool negated = false; (negated = accept("(?!")) || accept("(?=");) found.push_back({group(1), negated});
        return found;
    }

    Expression whole() {
        Expression result = choice(0);
        if (!rest_.empty()) throw Unenforceable("a parenthesis is not opened");
        return result;
    }

private:
    using Kind = Expression::Kind;

    bool accept(std::string_view expected) {
        const bool seen = rest_.starts_with(expected);
        if (seen) rest_.remove_prefix(expected.size());
        return seen;
    }

    char32_t take() {
        if (rest_.empty()) throw Unenforceable("it ends too soon");
        const utf8::Character next = utf8::at(rest_, 0);
        rest_.remove_prefix(next.size);
        return next.code;
    }

    Expression choice(int32_t depth) {
        if (depth > deepest_group) throw Unenforceable("it is nested too deeply");
        Expression result{Kind::choice};
        do {
            Expression& sequence = result.parts.emplace_back();
            while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
                sequence.parts.push_back(repeated(atom(depth)));
        } while (accept("|"));
        return result;
    }

    Expression group(int32_t depth) {
        Expression inner = choice(depth);
        if (!accept(")")) throw Unenforceable("a parenthesis is not closed");
        return inner;
    }

    Expression atom(int32_t depth) {
        if (accept("^")) return {Kind::text_start};
        if (accept("$")) return {Kind::text_end};
        if (accept(".")) return {Kind::character, {}, all_but({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
        if (accept("[")) return {Kind::character, {}, character_class()};
        if (accept("(?:")) return group(depth + 1);
        if (!rest_.starts_with("(?<=") && !rest_.starts_with("(?<!") && (accept("(?<") || accept("(?P<"))) {
            while (take() != '>') {
            }
            return group(depth + 1);
        }
        if (rest_.starts_with("(?")) throw Unenforceable("it has a lookaround or a flag");
        if (accept("(")) return group(depth + 1);
        if (accept("*") || accept("+") || accept("?")) throw Unenforceable("it repeats nothing");
        return {Kind::character, {}, character()};
    }

    std::optional<int32_t> count() {
        int32_t value = 0;
        if (rest_.empty() || rest_[0] == '-') return std::nullopt;
        const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
        if (error == std::errc::result_out_of_range) throw Unenforceable("a count is too large");
        rest_.remove_prefix(end - rest_.data());
        return error == std::errc() ? std::optional(value) : std::nullopt;
    }

    /// A brace that starts no counts is an ordinary character.
    bool counts(Expression& repetition) {
        const std::string_view before = rest_;
        const std::optional<int32_t> least = accept("{") ? count() : std::nullopt;
        if (least) {
            repetition.least = *least;
            repetition.most = accept(",") ? count().value_or(no_limit) : *least;
            if (accept("}")) return true;
        }
        rest_ = before;
        return false;
    }

    Expression repeated(Expression item) {
        Expression repetition{Kind::repetition};
        if (accept("+"))
            repetition.least = 1;
        else if (accept("?"))
            repetition.most = 1;
        else if (!accept("*") && !counts(repetition))
            return item;
        if (repetition.most != no_limit && repetition.most < repetition.least)
            throw Unenforceable("its counts are out of order");
        accept("?");  // laziness does not change what matches
        repetition.parts.push_back(std::move(item));
        return repetition;
    }

    Ranges character_class() {
        const bool negated = accept("^");
        Ranges ranges;
        const auto is_single = [](const Ranges& some) { return some.size() == 1 && some[0].first == some[0].second; };
        while (!accept("]")) {
            Ranges item = character();
            if (is_single(item) && !rest_.starts_with("-]") && accept("-")) {
                const Ranges last = character();
                if (!is_single(last))
                    ranges.emplace_back('-', '-');
                else if (last[0].first < item[0].first)
                    throw Unenforceable("a range is out of order");
                else
                    item[0].second = last[0].first;
                ranges.insert(ranges.end(), last.begin(), last.end());
            }
            ranges.insert(ranges.end(), item.begin(), item.end());
        }
        return negated ? all_but(std::move(ranges)) : ranges;
    }

    char32_t hexadecimal(size_t digits) {
        uint32_t code = 0;
        if (rest_.size() < digits ||
            std::from_chars(rest_.data(), rest_.data() + digits, code, 16).ptr != rest_.data() + digits)
            throw Unenforceable("it has a bad escape");
        rest_.remove_prefix(digits);
        return code;
    }

    Ranges character() {
        static const std::map<char32_t, Ranges> classes{{'d', {CodeRange('0', '9')}},
                                                        {'w', {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
                                                        {'s',
                                                         {{'\t', '\r'},
                                                          {' ', ' '},
                                                          {0xa0, 0xa0},
                                                          {0x1680, 0x1680},
                                                          {0x2000, 0x200a},
                                                          {0x2028, 0x2029},
                                                          {0x202f, 0x202f},
                                                          {0x205f, 0x205f},
                                                          {0x3000, 0x3000},
                                                          {0xfeff, 0xfeff}}}};
        static const std::map<char32_t, char32_t> controls{{'0', '\0'}, {'f', '\f'}, {'n', '\n'},
                                                           {'r', '\r'}, {'t', '\t'}, {'v', '\v'}};
        if (!accept("\\")) return only(take());
        const char32_t letter = take();
        if (letter >= 0x80 || std::isalnum(static_cast<int>(letter)) == 0) return only(letter);
        if (classes.contains(letter)) return classes.at(letter);
        if (const char32_t lower = std::tolower(static_cast<int>(letter)); classes.contains(lower))
            return all_but(classes.at(lower));
        if (controls.contains(letter)) return only(controls.at(letter));
        if (letter == 'x' || letter == 'u') return only(hexadecimal(letter == 'x' ? 2 : 4));
        throw Unenforceable("it has an escape that is not supported");
    }

    std::string_view rest_;
};

class Nfa {
public:
    /// The expression may be followed by anything, and unless it is anchored be preceded by anything.
    Nfa(const Expression& expression, bool anchored) {
        const int32_t start = add();
        if (!anchored) states_[start].edges.push_back({0, utf8::last_code_point, start});
        matched_ = follow(build(expression, follow(start)));
        states_[matched_].edges.push_back({0, utf8::last_code_point, matched_});
    }

    Dfa deterministic() {
        Dfa dfa;
        std::vector<std::vector<int32_t>> subsets{closure({0}, true, false)};
        std::map<std::vector<int32_t>, int32_t> numbers;
        for (size_t state = 0; state < subsets.size(); ++state) {
            const std::vector<int32_t> subset = subsets[state];
            dfa.states[state].accepts = closure(subset, state == 0, true) == std::vector{matched_};
            std::vector<Dfa::Edge> edges;
            std::set<char32_t> cuts;
            for (const int32_t member : subset) {
                for (const Dfa::Edge& edge : states_[member].edges) {
                    edges.push_back(edge);
                    cuts.insert({edge.first, edge.last + 1});
                }
            }
            for (auto cut = cuts.begin(); cut != cuts.end(); ++cut) {
                std::vector<int32_t> targets;
                for (const Dfa::Edge& edge : edges) {
                    if (edge.first <= *cut && *cut <= edge.last) targets.push_back(edge.to);
                }
                spend(edges.size() / 16);
                if (targets.empty()) continue;
                const auto [entry, added] = numbers.emplace(closure(std::move(targets), false, false), 0);
                if (added) {
                    entry->second = dfa.add_state();
                    subsets.push_back(entry->first);
                }
                dfa.states[state].edges.push_back({*cut, *std::next(cut) - 1, entry->second});
            }
        }
        return dfa;
    }

private:
    using Kind = Expression::Kind;

    struct State {
        Kind needs = Kind::sequence;  ///< `text_start` or `text_end` if its skips are open only there
        std::vector<int32_t> skips;
        std::vector<Dfa::Edge> edges;
        size_t visit = 0;
    };

    void spend(size_t steps) {
        if ((steps_ += steps) > most_subset_steps) throw Unenforceable("it takes too long to compile");
    }

    int32_t add() {
        if (states_.size() == most_nfa_states) throw Unenforceable("it needs too many states");
        states_.emplace_back();
        return static_cast<int32_t>(states_.size()) - 1;
    }

    int32_t follow(int32_t from) {
        const int32_t state = add();
        states_[from].skips.push_back(state);
        return state;
    }

    /// Returns the state that is reached once the expression has matched.
    int32_t build(const Expression& expression, int32_t from) {
        const int32_t end = add();
        switch (expression.kind) {
            case Kind::character:
                // A repetition copies a class's ranges for each count.
                spend(expression.ranges.size());
                for (const auto& [first, last] : expression.ranges) states_[from].edges.push_back({first, last, end});
                return end;
            case Kind::choice:
                for (const Expression& part : expression.parts) {
                    const int32_t reached = build(part, follow(from));
                    states_[reached].skips.push_back(end);
                }
                return end;
            case Kind::sequence:
                for (const Expression& part : expression.parts) from = build(part, from);
                break;
            case Kind::repetition:
                for (int32_t count = 0; count < std::max(expression.least, expression.most); ++count) {
                    if (count >= expression.least) states_[from].skips.push_back(end);
                    from = build(expression.parts[0], from);
                }
                if (expression.most == no_limit) {
                    from = follow(from);
                    const int32_t reached = build(expression.parts[0], from);
                    states_[reached].skips.push_back(from);
                }
                break;
            case Kind::text_start:
            case Kind::text_end:
                from = follow(from);
                states_[from].needs = expression.kind;
                break;
        }
        states_[from].skips.push_back(end);
        return end;
    }

    /// The states that can be reached without a character, and that wait for one or for the end.
    std::vector<int32_t> closure(std::vector<int32_t> pending, bool at_start, bool at_end) {
        ++visits_;
        std::vector<int32_t> reached;
        while (!pending.empty()) {
            const int32_t number = pending.back();
            pending.pop_back();
            // After a match, nothing else matters.
            if (number == matched_) return {matched_};
            State& state = states_[number];
            if (std::exchange(state.visit, visits_) == visits_) continue;
            spend(1);
            if (!state.edges.empty() || state.needs == Kind::text_end) reached.push_back(number);
            if (state.needs == Kind::text_start ? at_start : state.needs != Kind::text_end || at_end)
                pending.insert(pending.end(), state.skips.begin(), state.skips.end());
        }
        std::sort(reached.begin(), reached.end());
        return reached;
    }

    std::vector<State> states_;
    int32_t matched_ = 0;
    size_t visits_ = 0;
    size_t steps_ = 0;
};

}  // namespace

Dfa search_regex(std::string_view pattern) {
    constexpr size_t most_lookaheads = 16;
    RegexParser parser(pattern);
    const std::vector<RegexParser::Lookahead> lookaheads = parser.leading_lookaheads();
    const Expression rest = parser.whole();
    if (lookaheads.size() > most_lookaheads) throw Unenforceable("it has too many lookaheads");
    if (!lookaheads.empty() && rest.parts.size() > 1) throw Unenforceable("a lookahead lies in one alternative");
    Dfa language = Nfa(rest, !lookaheads.empty()).deterministic();
    for (const auto& [expression, negated] : lookaheads) {
        Dfa ahead = Nfa(expression, true).deterministic();
        language = intersection(language, negated ? complement(std::move(ahead)) : std::move(ahead));
    }
    return language;
}

}  // namespace quern::schema
