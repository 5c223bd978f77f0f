#include "text/grammar/strings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/grammar/automaton.h"

namespace quern::grammar {
namespace {

/// Says whether a string that has reached a state with so many characters can still be completed.
class Prospects {
public:
    Prospects(const schema::Dfa& language, schema::Length length)
        : length_(length), distances_(language.distances()), while_too_short_(length.least) {
        for (int32_t count = length.least - 1; count >= 0; --count) {
            for (const schema::Dfa::State& state : language.states) {
                while_too_short_[count].push_back(std::any_of(state.edges.begin(), state.edges.end(), [&](auto& edge) {
                    return edge.is_writable() && can_end(edge.to, count + 1);
                }));
            }
        }
    }

    bool can_end(int32_t state, int32_t count) const {
        if (count < length_.least) return while_too_short_[count][state];
        return distances_[state] >= 0 && length_.contains(count + distances_[state]);
    }

private:
    schema::Length length_;
    std::vector<int32_t> distances_;
    std::vector<std::vector<bool>> while_too_short_;
};

}  // namespace

Sequence StringGrammar::strings(std::shared_ptr<const schema::Dfa> language, schema::Length length) {
    Prospects made(*language, length);
    if (!made.can_end(0, 0)) return rules_.any_of({});
    return rules_.machine({0, 0}, [this, length, dfa = std::move(language), prospects = std::move(made)](
                                      const Rules::Key& key, const Rules::Next& next) {
        const schema::Dfa::State& state = dfa->states[key[0]];
        // Without an upper bound, counting stops at the lower one.
        const int32_t count = length.most == schema::any_length ? std::min(key[1] + 1, length.least) : key[1] + 1;
        std::map<int32_t, std::vector<CodeRange>> by_target;
        for (const schema::Dfa::Edge& edge : state.edges) {
            if (prospects.can_end(edge.to, count)) by_target[edge.to].emplace_back(edge.first, edge.last);
        }
        std::vector<Sequence> alternatives;
        if (state.accepts && key[1] >= length.least) alternatives.emplace_back();
        for (const auto& [target, ranges] : by_target)
            alternatives.push_back(character(ranges) + next({target, count}));
        return alternatives;
    });
}

Sequence StringGrammar::character(const std::vector<CodeRange>& ranges) {
    const auto [entry, added] = characters_.try_emplace(ranges);
    if (!added) return entry->second;
    if (spelling_ == Spelling::raw) return entry->second = rules_.characters(ranges);
    std::vector<CodeRange> unescaped;
    std::vector<std::string> escapes;
    for (auto [first, last] : ranges) {
        for (char32_t code = first; code <= std::min<char32_t>(last, '\\'); ++code) {
            if (code >= ' ' && code != '"' && code != '\\') continue;
            const std::string quoted = Json(std::string(1, static_cast<char>(code))).dump();
            escapes.push_back(quoted.substr(1, quoted.size() - 2));
            if (code > first) unescaped.emplace_back(first, code - 1);
            first = code + 1;
        }
        if (first <= last) unescaped.emplace_back(first, last);
    }
    return entry->second = rules_.any_of({rules_.characters(unescaped), rules_.one_of_words(std::move(escapes))});
}

Sequence add_context_free(Rules& rules, const schema::ContextFree& syntax,
                          const std::function<Sequence(const std::shared_ptr<const schema::Dfa>&)>& spell) {
    std::vector<Sequence> terminals;
    for (const auto& terminal : syntax.terminals) terminals.push_back(spell(terminal));
    std::vector<Symbol> declared(syntax.rules.size());
    for (Symbol& rule : declared) rule = rules.declare();
    for (size_t rule = 0; rule < declared.size(); ++rule) {
        for (const schema::Productions::Alternative& alternative : syntax.rules[rule]) {
            Sequence symbols;
            for (const auto [index, is_rule] : alternative)
                symbols = std::move(symbols) + (is_rule ? Sequence{declared[index]} : terminals[index]);
            rules.add(declared[rule], std::move(symbols));
        }
    }
    return {declared.front()};
}

bool derives(const schema::ContextFree& syntax, std::string_view text) {
    Automaton::Allowance allowance = 1'000'000;
    try {
        Rules rules;
        StringGrammar raw(rules, StringGrammar::Spelling::raw);
        rules.root =
            add_context_free(rules, syntax, [&](const auto& terminal) { return raw.strings(terminal); }).front();
        rules.finish();
        Automaton automaton(rules);
        return automaton.accepts(automaton.next(Automaton::start, text, allowance));
    } catch (const Error&) {
        return false;
    }
}

}  // namespace quern::grammar
