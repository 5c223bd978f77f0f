#pragma once

#include <array>
#include <cstdint>
#include <map>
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
class Automaton {
public:
    using State = int32_t;
    static constexpr State dead = 0;
    static constexpr State start = 1;

    /// The rules must be finished, and outlive this.
    explicit Automaton(Rules& rules);

    /// Whether it has grown so much that new users should start afresh.
    bool is_large() const;

    struct Mask {
        std::vector<uint32_t> words;  ///< the tokens that do not lead to the dead state
        bool allows_all = false;
    };

    /// Both take the steps that they spend on new states from `allowance`, and fail once that is used up.
    State next(State state, std::string_view bytes, int64_t& allowance);
    const Mask& mask(State state, const TokenTrie& trie, size_t words, int64_t& allowance);
    bool accepts(State state) const { return states_[state].accepts; }

private:
    /// The symbols that are left of one alternative, on top of another stack. Stack 0 is empty.
    struct Stack {
        const Symbol* next;
        const Symbol* end;
        int32_t below;
    };
    struct Known {
        const std::vector<int32_t>* stacks;
        bool accepts;
    };

    int32_t push(const Symbol* next, const Symbol* end, int32_t below);
    int32_t pop_symbol(int32_t stack) {
        return push(stacks_[stack].next + 1, stacks_[stack].end, stacks_[stack].below);
    }
    State close(std::vector<int32_t> pending, int64_t& allowance);
    State compute_next(State state, uint8_t byte, int64_t& allowance);

    /// About its bytes, with those of the rules.
    size_t size() const { return size_ + 32 * rules_.symbols(); }

    State step(State state, uint8_t byte, int64_t& allowance) {
        const State known = transitions_[state][byte];
        return known >= 0 ? known : compute_next(state, byte, allowance);
    }

    Rules& rules_;
    std::vector<Stack> stacks_{{}};
    std::map<std::pair<const Symbol*, int32_t>, int32_t> stack_numbers_;
    std::map<std::vector<int32_t>, State> state_numbers_;
    std::vector<Known> states_;
    std::vector<std::array<State, 256>> transitions_;
    std::unordered_map<State, Mask> masks_;
    size_t size_ = 0;
};

}  // namespace quern::grammar
