#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "text/grammar/rules.h"
#include "text/schema/schema.h"

namespace quern::grammar {

/// Rules for the strings of regular languages, as they are or with JSON's escapes.
class StringGrammar {
public:
    enum class Spelling : uint8_t { raw, json };

    /// Its machines use it, so it must live as long as the rules.
    StringGrammar(Rules& rules, Spelling spelling) : rules_(rules), spelling_(spelling) {}

    /// Without quotes.
    Sequence strings(std::shared_ptr<const schema::Dfa> language, schema::Length length = {});

private:
    Sequence character(const std::vector<CodeRange>& ranges);

    Rules& rules_;
    Spelling spelling_;
    std::map<std::vector<CodeRange>, Sequence> characters_;
};

/// Rules for the strings of a recursive grammar. `spell` gives those of each terminal.
Sequence add_context_free(Rules& rules, const schema::ContextFree& syntax,
                          const std::function<Sequence(const std::shared_ptr<const schema::Dfa>&)>& spell);
/// Whether the grammar has this string. False too if finding out takes over a million steps.
bool derives(const schema::ContextFree& syntax, std::string_view text);

}  // namespace quern::grammar
