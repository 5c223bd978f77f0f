#pragma once

#include <string>
#include <string_view>

namespace quern::schema {

/// A regular expression that matches the whole texts of a grammar in Lark's notation, in which OpenAI's custom tools
/// state their input. Throws Unenforceable if a rule is recursive, or for a directive other than `%import common`.
std::string lark_pattern(std::string_view grammar);

}  // namespace quern::schema
