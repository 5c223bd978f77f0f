#pragma once

#include <memory>
#include <vector>

#include "text/schema/dfa.h"
#include "text/schema/lark.h"

namespace quern::schema {

/// A recursive grammar in the form that the parser of replies takes: no rule can start with itself. Rule 0 is the
/// start.
struct ContextFree {
    /// The terminals are those of the productions' patterns. Throws Unenforceable if left recursion cannot be removed,
    /// as where it lies behind a part that may be empty.
    ContextFree(const Productions& productions, std::vector<std::shared_ptr<const Dfa>> compiled_terminals);

    std::vector<std::shared_ptr<const Dfa>> terminals;
    std::vector<std::vector<Productions::Alternative>> rules;
};

}  // namespace quern::schema
