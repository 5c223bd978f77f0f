#include "text/grammar.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "text/grammar/automaton.h"
#include "text/grammar/reply_grammar.h"

namespace quern {
namespace {

using grammar::Automaton;

constexpr size_t kept_grammars = 8;
/// A reply may spend this many steps on new states at once, about a tenth of a second, and earns some back with each
/// mask. Masks are computed on the engine's thread, where every other request waits for them.
constexpr int64_t full_allowance = 1'000'000;
constexpr int64_t allowance_for_a_mask = 20'000;

/// Requests with the same rules share what has been learnt of them.
struct Shared {
    Shared(std::string rules_key, std::unique_ptr<grammar::ReplyGrammar> reply_grammar,
           std::shared_ptr<const grammar::TokenTrie> token_trie)
        : key(std::move(rules_key)),
          reply(std::move(reply_grammar)),
          automaton(reply->rules()),
          trie(std::move(token_trie)) {}

    const std::string key;
    const std::unique_ptr<grammar::ReplyGrammar> reply;
    std::mutex mutex;
    Automaton automaton;
    std::shared_ptr<const grammar::TokenTrie> trie;
    /// Can be read without waiting for a mask.
    std::atomic<bool> is_large = false;
};

class Constraint final : public TokenConstraint {
public:
    Constraint(std::shared_ptr<Shared> shared, const Tokenizer& tokenizer)
        : shared_(std::move(shared)), tokenizer_(tokenizer) {
        const std::lock_guard lock(shared_->mutex);
        enter(Automaton::start);
    }

    void fill_mask(std::span<uint32_t> mask) override {
        const std::lock_guard lock(shared_->mutex);
        *allowance_ = std::min(*allowance_ + allowance_for_a_mask, full_allowance);
        const std::vector<uint32_t>& allowed = mask_of(state_).words;
        std::fill(std::copy_n(allowed.begin(), std::min(allowed.size(), mask.size()), mask.begin()), mask.end(), 0);
        if (!complete_) return;
        for (const int32_t token : tokenizer_.end_tokens()) mask[token / 32] |= 1U << token % 32;
    }

    bool accept(int32_t token) override {
        if (tokenizer_.is_end(token)) return complete_;
        const std::lock_guard lock(shared_->mutex);
        const std::string_view piece = tokenizer_.visible_piece(token);
        const Automaton::State next = shared_->automaton.next(state_, piece, *allowance_);
        // Free text has no mask, so a token without text may come.
        if (piece.empty() || next == Automaton::dead) return free_;
        enter(next);
        return true;
    }

    bool is_free() const override { return free_; }
    bool is_complete() const override { return complete_; }
    std::unique_ptr<TokenConstraint> clone() const override { return std::make_unique<Constraint>(*this); }

private:
    const Automaton::Mask& mask_of(Automaton::State state) {
        shared_->is_large = shared_->automaton.is_large();
        return shared_->automaton.mask(state, *shared_->trie, ceil_div(tokenizer_.size(), 32), *allowance_);
    }

    /// Free text has only a few states, so their masks are soon all known.
    void enter(Automaton::State state) {
        const bool complete = shared_->automaton.accepts(state);
        free_ = complete && shared_->reply->has_free_text() && mask_of(state).allows_all;
        complete_ = complete;
        state_ = state;
    }

    std::shared_ptr<Shared> shared_;
    const Tokenizer& tokenizer_;
    /// Clones draw on it too.
    std::shared_ptr<int64_t> allowance_ = std::make_shared<int64_t>(full_allowance);
    Automaton::State state_ = Automaton::start;
    bool complete_ = false;
    bool free_ = false;
};

/// Equal for equal rules.
std::string key_of(const ReplyRules& rules) {
    const auto dumped = [](const Json* value) { return value != nullptr ? dump(*value) : ""; };
    return fmt::format("{} {} {} {} {}\n{}\n{}\n{}{}", static_cast<int>(rules.reasoning),
                       static_cast<const void*>(rules.dialect), rules.call_required, rules.parallel_calls,
                       dump(rules.call_name), dumped(rules.tools), dumped(rules.schema), rules.gbnf.has_value(),
                       rules.gbnf.value_or(""));
}

}  // namespace

struct GrammarCompiler::Cache {
    const Tokenizer& tokenizer;
    std::mutex mutex;
    std::shared_ptr<const grammar::TokenTrie> trie;
    std::list<std::shared_ptr<Shared>> recent;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer) : cache_(new Cache{tokenizer}) {}
GrammarCompiler::~GrammarCompiler() = default;

std::unique_ptr<TokenConstraint> GrammarCompiler::compile(const ReplyRules& rules,
                                                          std::vector<std::string>* warnings) const {
    if (!grammar::constrains(rules)) return nullptr;
    std::string key = key_of(rules);
    std::shared_ptr<Shared> shared;
    auto& recent = cache_->recent;
    {
        const std::lock_guard lock(cache_->mutex);
        if (!cache_->trie) cache_->trie = std::make_shared<grammar::TokenTrie>(cache_->tokenizer);
        recent.remove_if([](const auto& one) { return one->is_large.load(); });
        const auto found = std::find_if(recent.begin(), recent.end(), [&](const auto& one) { return one->key == key; });
        if (found != recent.end()) {
            shared = *found;
            recent.splice(recent.begin(), recent, found);
        }
    }
    if (!shared) {
        shared = std::make_shared<Shared>(std::move(key), grammar::ReplyGrammar::make(rules), cache_->trie);
        const std::lock_guard lock(cache_->mutex);
        recent.push_front(shared);
        if (recent.size() > kept_grammars) recent.pop_back();
    }
    const std::vector<std::string>& unenforced = shared->reply->warnings();
    if (warnings != nullptr) warnings->insert(warnings->end(), unenforced.begin(), unenforced.end());
    return std::make_unique<Constraint>(std::move(shared), cache_->tokenizer);
}

}  // namespace quern
