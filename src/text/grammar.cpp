#include "text/grammar.h"

#include <fmt/core.h>

#include <algorithm>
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
/// mask. The limit keeps one grammar from taking a core, and from delaying the batches that its request is in.
constexpr int64_t full_allowance = 1'000'000;
constexpr int64_t allowance_for_a_mask = 20'000;

/// Requests with the same rules share what has been learnt of them.
struct CompiledGrammar {
    CompiledGrammar(std::string rules_key, std::unique_ptr<grammar::ReplyGrammar> reply_grammar,
                    std::shared_ptr<const grammar::TokenTrie> token_trie)
        : key(std::move(rules_key)),
          reply(std::move(reply_grammar)),
          automaton(reply->rules()),
          trie(std::move(token_trie)) {}

    const std::string key;
    const std::unique_ptr<grammar::ReplyGrammar> reply;
    Automaton automaton;
    const std::shared_ptr<const grammar::TokenTrie> trie;
};

/// Only `fill_mask` computes masks. Before a token is sampled, its state is either free or asked for its mask, and both
/// mean that the token's transitions are known. So `accept` of a sampled token is a few look-ups with no lock.
class Constraint final : public TokenConstraint {
public:
    Constraint(std::shared_ptr<CompiledGrammar> compiled, const Tokenizer& tokenizer)
        : compiled_(std::move(compiled)), tokenizer_(tokenizer) {}

    void fill_mask(std::span<uint32_t> mask) override {
        *allowance_ = std::min(*allowance_ + allowance_for_a_mask, full_allowance);
        const auto allowed =
            compiled_->automaton.mask(state_, *compiled_->trie, ceil_div(tokenizer_.size(), 32), *allowance_);
        // The first request to reach this free text must sample as later ones do, which have no mask.
        if (is_free()) return std::fill(mask.begin(), mask.end(), ~0U);
        std::fill(std::copy_n(allowed->begin(), std::min(allowed->size(), mask.size()), mask.begin()), mask.end(), 0);
        if (!is_complete()) return;
        for (const int32_t token : tokenizer_.end_tokens()) mask[token / 32] |= 1U << token % 32;
    }

    bool accept(int32_t token) override {
        if (tokenizer_.is_end(token)) return is_complete();
        const std::string_view piece = tokenizer_.visible_piece(token);
        const Automaton::State next = compiled_->automaton.next(state_, piece, *allowance_);
        // Free text has no mask, so a token without text may come.
        if (piece.empty() || next == Automaton::dead) return is_free();
        state_ = next;
        return true;
    }

    /// Free text has only a few states, so they are soon all known.
    bool is_free() const override {
        return is_complete() && compiled_->reply->has_free_text() && compiled_->automaton.is_known_to_allow_all(state_);
    }
    bool is_complete() const override { return compiled_->automaton.accepts(state_); }
    std::unique_ptr<TokenConstraint> clone() const override {
        auto copy = std::make_unique<Constraint>(*this);
        copy->allowance_ = drafts_allowance_;
        return copy;
    }

private:
    std::shared_ptr<CompiledGrammar> compiled_;
    const Tokenizer& tokenizer_;
    std::shared_ptr<Automaton::Allowance> allowance_ = std::make_shared<Automaton::Allowance>(full_allowance);
    /// Clones share this one, so that a draft which is rejected cannot use up the reply's.
    std::shared_ptr<Automaton::Allowance> drafts_allowance_ = std::make_shared<Automaton::Allowance>(full_allowance);
    Automaton::State state_ = Automaton::start;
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
    std::list<std::shared_ptr<CompiledGrammar>> recent;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer) : cache_(new Cache{tokenizer}) {}
GrammarCompiler::~GrammarCompiler() = default;

std::unique_ptr<TokenConstraint> GrammarCompiler::compile(const ReplyRules& rules,
                                                          std::vector<std::string>* warnings) const {
    if (!grammar::constrains(rules)) return nullptr;
    std::string key = key_of(rules);
    std::shared_ptr<CompiledGrammar> compiled;
    auto& recent = cache_->recent;
    {
        const std::lock_guard lock(cache_->mutex);
        if (!cache_->trie) cache_->trie = std::make_shared<grammar::TokenTrie>(cache_->tokenizer);
        recent.remove_if([](const auto& one) { return one->automaton.is_large(); });
        const auto found = std::find_if(recent.begin(), recent.end(), [&](const auto& one) { return one->key == key; });
        if (found != recent.end()) {
            compiled = *found;
            recent.splice(recent.begin(), recent, found);
        }
    }
    if (!compiled) {
        compiled = std::make_shared<CompiledGrammar>(std::move(key), grammar::ReplyGrammar::make(rules), cache_->trie);
        const std::lock_guard lock(cache_->mutex);
        recent.push_front(compiled);
        if (recent.size() > kept_grammars) recent.pop_back();
    }
    const std::vector<std::string>& unenforced = compiled->reply->warnings();
    if (warnings != nullptr) warnings->insert(warnings->end(), unenforced.begin(), unenforced.end());
    return std::make_unique<Constraint>(std::move(compiled), cache_->tokenizer);
}

}  // namespace quern
