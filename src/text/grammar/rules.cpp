#include "text/grammar/rules.h"

#include <algorithm>
#include <map>
#include <string>

#include "base/fail.h"
#include "text/utf8.h"

namespace quern::grammar {
namespace {

constexpr size_t most_symbols = size_t{1} << 21;

}  // namespace

Rules::Rules() : sets(256) {
    for (size_t byte = 0; byte < sets.size(); ++byte) sets[byte].set(byte);
}

Rules::Key Rules::with(Key key, int32_t number) {
    const auto place = std::lower_bound(key.begin(), key.end(), number);
    if (place == key.end() || *place != number) key.insert(place, number);
    return key;
}

Symbol Rules::declare() {
    rules_.emplace_back();
    return {static_cast<int32_t>(rules_.size()) - 1, true};
}

void Rules::add(Symbol rule, Sequence alternative) {
    if (is_barren(alternative)) return;
    symbols_ += alternative.size() + 1;
    // What machines add later is limited by the automaton.
    if (symbols_ > most_symbols && !finished_)
        throw GrammarTooLarge(fmt::format("the grammar has more than {} symbols", most_symbols));
    rules_[rule.index].alternatives.push_back(std::move(alternative));
}

bool Rules::is_barren(const Sequence& symbols) const {
    return finished_ && std::any_of(symbols.begin(), symbols.end(),
                                    [&](Symbol symbol) { return symbol.is_rule && rules_[symbol.index].barren; });
}

Sequence Rules::closed(Symbol rule) {
    rules_[rule.index].barren = finished_ && !is_defined(rule);
    return {rule};
}

Symbol Rules::byte_set(const ByteSet& set) {
    sets.push_back(set);
    return {static_cast<int32_t>(sets.size()) - 1};
}

Sequence Rules::any_of(const std::vector<Sequence>& alternatives) {
    const Symbol rule = declare();
    for (const Sequence& alternative : alternatives) add(rule, alternative);
    return closed(rule);
}

Sequence Rules::literal(std::string_view bytes) {
    Sequence symbols;
    for (const char byte : bytes) symbols.push_back({static_cast<uint8_t>(byte)});
    return symbols;
}

/// Cuts the range until each byte of its encoding varies on its own.
void Rules::add_range(Symbol rule, char32_t first, char32_t last) {
    if (first >= 0xd800 && first < 0xe000) first = 0xe000;
    if (first > last) return;
    std::vector<char32_t> cuts{0x7f, 0x7ff, 0xd7ff, 0xffff};
    for (const char32_t low_bits : {0x3fU, 0xfffU, 0x3ffffU}) {
        if (last < 0x80 || (first | low_bits) == (last | low_bits)) continue;
        if ((first & low_bits) != 0) cuts.push_back(first | low_bits);
        if ((last & low_bits) != low_bits) cuts.push_back((last & ~low_bits) - 1);
    }
    for (const char32_t cut : cuts) {
        if (cut < first || cut >= last) continue;
        add_range(rule, first, cut);
        return add_range(rule, cut + 1, last);
    }
    std::string lowest;
    std::string highest;
    utf8::append(lowest, first);
    utf8::append(highest, last);
    Sequence bytes;
    for (size_t i = 0; i < lowest.size(); ++i) {
        ByteSet set;
        for (int byte = static_cast<uint8_t>(lowest[i]); byte <= static_cast<uint8_t>(highest[i]); ++byte)
            set.set(byte);
        bytes.push_back(byte_set(set));
    }
    add(rule, std::move(bytes));
}

Sequence Rules::characters(std::vector<CodeRange> ranges, bool negated) {
    const Symbol rule = declare();
    std::sort(ranges.begin(), ranges.end());
    char32_t next = 0;
    for (const auto& [first, last] : ranges) {
        if (!negated) add_range(rule, first, last);
        if (negated && first > next) add_range(rule, next, first - 1);
        next = std::max<char32_t>(next, last + 1);
    }
    if (negated) add_range(rule, next, utf8::last_code_point);
    return closed(rule);
}

Sequence Rules::repeat(const Sequence& item, int32_t least, int32_t most) {
    if (least > most_repetitions || most > most_repetitions)
        fail("a repetition's bounds may be at most {}", most_repetitions);
    if (most != unbounded && most < least) fail("a repetition's upper bound is below its lower one");
    const Sequence one = any_of({item});
    return machine(
        {0},
        [=](const Key& key, const Next& next) {
            const int32_t count = key[0];
            std::vector<Sequence> alternatives;
            if (count >= least) alternatives.emplace_back();
            if (count != most)
                alternatives.push_back(one + next({most == unbounded ? std::min(count + 1, least) : count + 1}));
            return alternatives;
        },
        least > 0 ? one : Sequence());
}

Sequence Rules::one_of_words(std::vector<std::string> words) {
    if (words.empty()) return any_of({});
    std::sort(words.begin(), words.end());
    // A state is a run of words, and how many bytes of their common beginning have been read.
    Key all{0, static_cast<int32_t>(words.size()), 0};
    return machine(std::move(all), [sorted = std::move(words)](const Key& key, const Next& next) {
        const int32_t depth = key[2];
        std::vector<Sequence> alternatives;
        for (int32_t first = key[0], end = first + 1; first < key[1]; first = end++) {
            const std::string_view word = sorted[first];
            while (end < key[1] && depth < std::ssize(word) && sorted[end][depth] == word[depth]) ++end;
            alternatives.push_back(end == first + 1 ? literal(word.substr(depth))
                                                    : literal(word.substr(depth, 1)) + next({first, end, depth + 1}));
        }
        return alternatives;
    });
}

Sequence Rules::state_of(Machine& machine, Key key) {
    const auto [entry, added] = machine.states.try_emplace(std::move(key));
    if (added) {
        entry->second = declare();
        rules_.back().machine = &machine;
        rules_.back().key = &entry->first;
        symbols_ += entry->first.size();
    }
    return {entry->second};
}

Sequence Rules::machine(Key start, Expand expand, Sequence needs) {
    const Sequence first = state_of(machines_.emplace_back(Machine{std::move(expand)}), std::move(start));
    // Until it is expanded, this stands for its alternatives.
    add(first.front(), std::move(needs));
    return closed(first.front());
}

const std::vector<Sequence>& Rules::alternatives_of(Symbol symbol) {
    Rule& rule = rules_[symbol.index];
    if (rule.machine == nullptr) return rule.alternatives;
    Machine& machine = *rule.machine;
    std::vector<Sequence> made = machine.expand(*rule.key, [&](Key key) { return state_of(machine, std::move(key)); });
    rule.machine = nullptr;
    rule.alternatives.clear();
    for (Sequence& alternative : made) add(symbol, std::move(alternative));
    return rule.alternatives;
}

void Rules::finish() {
    // An alternative waits for each of its rules to be shown fertile, and then shows that its own rule is.
    struct Waiting {
        int32_t rule;
        int32_t unproven;
    };
    std::vector<Waiting> waiting;
    std::vector<std::vector<int32_t>> users(rules_.size());
    std::vector<int32_t> proven;
    for (int32_t index = 0; index < std::ssize(rules_); ++index) {
        rules_[index].barren = true;
        for (const Sequence& alternative : rules_[index].alternatives) {
            Waiting entry{index, 0};
            for (const Symbol symbol : alternative) {
                if (!symbol.is_rule) continue;
                users[symbol.index].push_back(static_cast<int32_t>(waiting.size()));
                ++entry.unproven;
            }
            entry.unproven == 0 ? proven.push_back(index) : waiting.push_back(entry);
        }
    }
    while (!proven.empty()) {
        const int32_t index = proven.back();
        proven.pop_back();
        if (!std::exchange(rules_[index].barren, false)) continue;
        for (const int32_t user : users[index]) {
            if (--waiting[user].unproven == 0) proven.push_back(waiting[user].rule);
        }
    }
    finished_ = true;
    for (Rule& rule : rules_)
        std::erase_if(rule.alternatives, [&](const Sequence& symbols) { return is_barren(symbols); });
}

}  // namespace quern::grammar
