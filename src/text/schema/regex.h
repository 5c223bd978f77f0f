#pragma once

#include <string_view>

#include "text/schema/dfa.h"

namespace quern::schema {

/// The strings in which an ECMAScript regular expression finds a match. Throws Unenforceable for what is malformed, and
/// for back references, word boundaries, Unicode properties and any lookaround but lookaheads after a leading `^`.
Dfa search_regex(std::string_view pattern);

}  // namespace quern::schema
