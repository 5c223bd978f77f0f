#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string>
#include <string_view>

namespace quern {

/// Objects keep their keys in order. Include <nlohmann/json.hpp> only in source files that look inside a value.
using Json = nlohmann::ordered_json;

inline constexpr int max_json_depth = 128;

/// Parses one document, with or without a byte-order mark, in time proportional to its size (Json::parse is quadratic
/// in an object's keys). Of two equal keys the later value counts. Malformed or too deeply nested text is an Error
/// that starts with `source`, such as "the request body".
Json parse_json(std::string_view text, std::string_view source);

/// Bytes that are not UTF-8 become U+FFFD. With an indent of -1 it is one line.
std::string dump(const Json& value, int indent = -1);

}  // namespace quern
