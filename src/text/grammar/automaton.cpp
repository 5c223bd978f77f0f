#include "text/grammar/automaton.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "base/fail.h"
#include "base/units.h"

namespace quern::grammar {
namespace {

constexpr size_t longest_token = 1024;
constexpr size_t most_stacks_in_a_state = 65536;
constexpr size_t largest_automaton = 256 * mebibyte;
constexpr size_t most_masks = 512;

}  // namespace

TokenTrie::TokenTrie(const Tokenizer& tokenizer) {
    std::vector<std::pair<std::string_view, int32_t>> pieces;
    for (int32_t token = 0; token < tokenizer.size(); ++token) {
        const std::string_view piece = tokenizer.visible_piece(token);
        if (!piece.empty() && piece.size() < longest_token && !tokenizer.is_end(token))
            pieces.emplace_back(piece, token);
    }
    std::sort(pieces.begin(), pieces.end());
    tokens = static_cast<int32_t>(pieces.size());
    pieces.emplace_back("", -1);
    std::string_view previous;
    std::vector<size_t> path;
    for (const auto& [piece, token] : pieces) {
        size_t shared =
            std::mismatch(piece.begin(), piece.end(), previous.begin(), previous.end()).first - piece.begin();
        // A second token with the same bytes gets a last node of its own.
        if (shared == piece.size() && shared > 0) --shared;
        for (; path.size() > shared; path.pop_back()) nodes[path.back()].after = static_cast<uint32_t>(nodes.size());
        for (size_t depth = shared; depth < piece.size(); ++depth) {
            path.push_back(nodes.size());
            nodes.push_back({static_cast<uint8_t>(piece[depth]), static_cast<uint16_t>(depth),
                             depth + 1 == piece.size() ? token : -1, 0});
        }
        previous = piece;
    }
}

Automaton::Automaton(Rules& rules)
    : states_(std::make_unique_for_overwrite<Known*[]>(largest_automaton / sizeof(Known) + 1)), rules_(rules) {
    Allowance allowance = most_stacks_in_a_state;
    close({}, allowance);
    if (close({push(&rules_.root, &rules_.root + 1, 0)}, allowance) != start) fail("no text fits the grammar");
}

/// A finished alternative leaves nothing on the stack, so a rule that ends in itself does not make it deeper.
int32_t Automaton::push(const Symbol* next, const Symbol* end, int32_t below) {
    if (next == end) return below;
    const auto [entry, added] = stack_numbers_.emplace(std::pair(next, below), static_cast<int32_t>(stacks_.size()));
    if (added) stacks_.push_back({next, end, below});
    size_ += added ? 96 : 0;
    return entry->second;
}

/// Expands rules until a byte is next on every stack.
Automaton::State Automaton::close(std::vector<int32_t> pending, Allowance& allowance) {
    if (size() > largest_automaton) fail("the grammar needs more than {} of states", format_bytes(largest_automaton));
    if (allowance < 0) fail("the grammar is too ambiguous: its masks take too long to compute");
    std::unordered_set<int32_t> seen;
    std::vector<int32_t> closed;
    while (!pending.empty()) {
        const int32_t stack = pending.back();
        pending.pop_back();
        if (!seen.insert(stack).second) continue;
        if (seen.size() > most_stacks_in_a_state) fail("the grammar is left-recursive, or too ambiguous");
        if (stack == 0 || !stacks_[stack].next->is_rule) {
            closed.push_back(stack);
            continue;
        }
        const int32_t rest = pop_symbol(stack);
        for (const Sequence& alternative : rules_.alternatives_of(*stacks_[stack].next)) {
            pending.push_back(push(alternative.data(), alternative.data() + alternative.size(), rest));
        }
    }
    allowance -= std::ssize(seen);
    std::sort(closed.begin(), closed.end());
    const auto [entry, added] = state_numbers_.emplace(std::move(closed), static_cast<State>(known_.size()));
    if (added) {
        Known& known = known_.emplace_back();
        known.stacks = &entry->first;
        known.accepts = !entry->first.empty() && entry->first.front() == 0;
        for (std::atomic<State>& transition : known.transitions) transition.store(-1, std::memory_order_relaxed);
        states_[entry->second] = &known;
        size_ += sizeof known + sizeof(int32_t) * entry->first.size();
    }
    is_large_ = size() > largest_automaton / 8;
    return entry->second;
}

Automaton::State Automaton::compute_next(State state, uint8_t byte, Allowance& allowance) {
    std::unique_lock place_in_line(next_in_line_);
    const std::lock_guard lock(building_);
    place_in_line.unlock();
    // Testing a stack for a byte takes a fraction of the time of expanding one.
    allowance -= std::ssize(*states_[state]->stacks) / 8;
    std::vector<int32_t> advanced;
    // Every byte that the same stacks take leads to the same state.
    ByteSet alike = ~ByteSet();
    for (const int32_t stack : *states_[state]->stacks) {
        if (stack == 0) continue;
        const ByteSet& set = rules_.sets[stacks_[stack].next->index];
        alike &= set[byte] ? set : ~set;
        if (set[byte]) advanced.push_back(pop_symbol(stack));
    }
    const State result = close(std::move(advanced), allowance);
    for (size_t other = 0; other < alike.size(); ++other) {
        if (alike[other]) states_[state]->transitions[other].store(result, std::memory_order_release);
    }
    return result;
}

Automaton::State Automaton::next(State state, std::string_view bytes, Allowance& allowance) {
    for (const char byte : bytes) state = step(state, static_cast<uint8_t>(byte), allowance);
    return state;
}

std::shared_ptr<const Automaton::Mask> Automaton::mask(State state, const TokenTrie& trie, size_t words,
                                                       Allowance& allowance) {
    {
        const std::lock_guard lock(masks_mutex_);
        if (const auto found = masks_.find(state); found != masks_.end()) return found->second;
    }
    Mask allowed(words);
    std::array<State, longest_token> path{state};
    for (size_t index = 0; index < trie.nodes.size();) {
        const TokenTrie::Node& node = trie.nodes[index];
        const State reached = path[node.depth + 1] = step(path[node.depth], node.byte, allowance);
        if (reached != dead && node.token >= 0) allowed[node.token / 32] |= 1U << node.token % 32;
        index = reached == dead ? node.after : index + 1;
    }
    int32_t count = 0;
    for (const uint32_t word : allowed) count += std::popcount(word);
    states_[state]->allows_all = count == trie.tokens;
    const std::lock_guard lock(masks_mutex_);
    if (masks_.size() == most_masks) masks_.clear();
    return masks_[state] = std::make_shared<const Mask>(std::move(allowed));
}

}  // namespace quern::grammar
