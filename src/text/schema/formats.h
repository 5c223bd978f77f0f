#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace quern::schema {

/// A regular expression that matches only strings of this `format`, and all their usual spellings. Empty for a format
/// that is not known.
std::optional<std::string> format_pattern(std::string_view format);

}  // namespace quern::schema
