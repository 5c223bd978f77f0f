#include "text/schema/dfa.h"

#include <algorithm>
#include <map>
#include <set>

#include "text/utf8.h"

namespace quern::schema {

Dfa Dfa::of_any_text() {
    return {{{true, {{0, utf8::last_code_point, 0}}}}};
}

Dfa Dfa::of_words(const std::vector<std::string>& words) {
    Dfa trie;
    // In sorted order, the edge that a word shares with earlier ones is always the last.
    for (const std::string& word : std::set(words.begin(), words.end())) {
        int32_t state = 0;
        for (size_t offset = 0; offset < word.size(); offset += utf8::at(word, offset).size) {
            const char32_t code = utf8::at(word, offset).code;
            if (trie.states[state].edges.empty() || trie.states[state].edges.back().first != code) {
                const int32_t added = trie.add_state();
                trie.states[state].edges.push_back({code, code, added});
            }
            state = trie.states[state].edges.back().to;
        }
        trie.states[state].accepts = true;
    }
    return trie;
}

int32_t Dfa::add_state() {
    if (states.size() == most_states) throw Unenforceable("it needs too many states");
    states.emplace_back();
    return static_cast<int32_t>(states.size()) - 1;
}

bool Dfa::matches(std::string_view text) const {
    int32_t state = 0;
    for (size_t offset = 0; offset < text.size(); offset += utf8::at(text, offset).size) {
        const char32_t code = utf8::at(text, offset).code;
        const std::vector<Edge>& edges = states[state].edges;
        const auto edge =
            std::partition_point(edges.begin(), edges.end(), [&](const Edge& e) { return e.last < code; });
        if (edge == edges.end() || edge->first > code) return false;
        state = edge->to;
    }
    return states[state].accepts;
}

std::vector<int32_t> Dfa::distances() const {
    std::vector<std::vector<int32_t>> sources(states.size());
    std::vector<int32_t> distance(states.size(), -1);
    std::vector<int32_t> queue;
    for (int32_t state = 0; state < std::ssize(states); ++state) {
        for (const Edge& edge : states[state].edges) {
            if (edge.is_writable()) sources[edge.to].push_back(state);
        }
        if (!states[state].accepts) continue;
        distance[state] = 0;
        queue.push_back(state);
    }
    for (size_t next = 0; next < queue.size(); ++next) {
        for (const int32_t source : sources[queue[next]]) {
            if (distance[source] >= 0) continue;
            distance[source] = distance[queue[next]] + 1;
            queue.push_back(source);
        }
    }
    return distance;
}

Dfa intersection(const Dfa& a, const Dfa& b) {
    Dfa product;
    std::vector<std::pair<int32_t, int32_t>> pairs{{0, 0}};
    std::map<std::pair<int32_t, int32_t>, int32_t> numbers{{pairs.front(), 0}};
    for (size_t state = 0; state < pairs.size(); ++state) {
        const Dfa::State& left = a.states[pairs[state].first];
        const Dfa::State& right = b.states[pairs[state].second];
        product.states[state].accepts = left.accepts && right.accepts;
        for (auto x = left.edges.begin(), y = right.edges.begin(); x != left.edges.end() && y != right.edges.end();) {
            const char32_t first = std::max(x->first, y->first);
            const char32_t last = std::min(x->last, y->last);
            if (first <= last) {
                const auto [entry, added] = numbers.emplace(std::pair(x->to, y->to), 0);
                if (added) {
                    entry->second = product.add_state();
                    pairs.push_back(entry->first);
                }
                product.states[state].edges.push_back({first, last, entry->second});
            }
            x->last == last ? ++x : ++y;
        }
    }
    return product;
}

Dfa complement(Dfa language) {
    const int32_t refused = language.add_state();
    for (Dfa::State& state : language.states) {
        std::vector<Dfa::Edge> edges;
        char32_t next = 0;
        for (const Dfa::Edge& edge : state.edges) {
            if (edge.first > next) edges.push_back({next, edge.first - 1, refused});
            edges.push_back(edge);
            next = edge.last + 1;
        }
        if (next <= utf8::last_code_point) edges.push_back({next, utf8::last_code_point, refused});
        state = {!state.accepts, std::move(edges)};
    }
    return language;
}

}  // namespace quern::schema
