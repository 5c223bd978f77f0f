#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/grammar/rules.h"
#include "text/tokenizer.h"

namespace quern::grammar {

/// The visible bytes of every token, in a trie laid out for one pass from front to back.
struct TokenTrie {
    struct Node {
        uint8_t byte;
        uint16_t depth;  ///< of its parent
        int32_t token;   ///< that ends here, or -1
        uint32_t after;  ///< the next node that is not a descendant
    };

    explicit TokenTrie(const Tokenizer& tokenizer);

    std::vector<Node> nodes;
    int32_t tokens = 0;
};

/// A grammar as a deterministic automaton that is built while it is used. A state is a set of parser stacks. Once a
/// state has been seen, a byte costs one look-up and its mask nothing.
///
/// Threads may share it. A known transition is read without a lock, and no lock is held for longer than one new
/// transition takes, so a slow mask holds up only the thread that asked for it.
class Automaton {
public:
    using State = int32_t;
    static constexpr State dead = 0;
    static constexpr State start = 1;

    /// The rules must be finished, and outlive this.
    explicit Automaton(Rules& rules);

    /// Whether it has grown so much that new users should start afresh.
    bool is_large() const { return is_large_; }

    /// A bit for each token that does not lead to the dead state.
    using Mask = std::vector<uint32_t>;
    /// The steps that may still be spent on new states.
    using Allowance = std::atomic<int64_t>;

    /// Both fail once the allowance is used up. A state's mask makes the transitions of all tokens from it known.
    State next(State state, std::string_view bytes, Allowance& allowance);
    std::shared_ptr<const Mask> mask(State state, const TokenTrie& trie, size_t words, Allowance& allowance);

    bool accepts(State state) const { return states_[state]->accepts; }
    /// Whether every token may follow. False until the state's mask has been computed.
    bool is_known_to_allow_all(State state) const { return states_[state]->allows_all; }

private:
    /// The symbols that are left of one alternative, on top of another stack. Stack 0 is empty.
    struct Stack {
        const Symbol* next;
        const Symbol* end;
        int32_t below;
    };
    struct Known {
        const std::vector<int32_t>* stacks = nullptr;
        bool accepts = false;
        std::atomic<bool> allows_all = false;
        std::array<std::atomic<State>, 256> transitions;  ///< -1 until computed
    };

    int32_t push(const Symbol* next, const Symbol* end, int32_t below);
    int32_t pop_symbol(int32_t stack) {
        return push(stacks_[stack].next + 1, stacks_[stack].end, stacks_[stack].below);
    }
    State close(std::vector<int32_t> pending, Allowance& allowance);
    State compute_next(State state, uint8_t byte, Allowance& allowance);

    /// About its bytes, with those of the rules.
    size_t size() const { return size_ + 32 * rules_.symbols(); }

    State step(State state, uint8_t byte, Allowance& allowance) {
        const State known = states_[state]->transitions[byte].load(std::memory_order_acquire);
        return known >= 0 ? known : compute_next(state, byte, allowance);
    }

    /// Has room for every state that the limit of size admits, so that it never moves under a reader.
    std::unique_ptr<Known*[]> states_;
    std::atomic<bool> is_large_ = false;

    /// A thread holds this while it waits for `building_`, so that a mask's run of transitions cannot starve it.
    std::mutex next_in_line_;
    /// Guards the members from here to `size_`.
    std::mutex building_;
    Rules& rules_;
    std::vector<Stack> stacks_{{}};
    std::map<std::pair<const Symbol*, int32_t>, int32_t> stack_numbers_;
    std::map<std::vector<int32_t>, State> state_numbers_;
    std::deque<Known> known_;
    size_t size_ = 0;

    std::mutex masks_mutex_;
    std::unordered_map<State, std::shared_ptr<const Mask>> masks_;
};

}  // namespace quern::grammar
