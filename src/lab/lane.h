#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace quern::lab {

/// One cold turn of a coding agent: so much frozen text in, and so many tokens out.
struct Lane {
    std::string name;
    int32_t characters = 0;
    int32_t output_tokens = 0;
    int32_t context = 0;

    /// short, long, extended or near-capacity; PROMPT+OUTPUT in tokens; or recent, for the median of that model's.
    static Lane named(std::string_view name, const std::string& model);

    /// Runs can be compared only if this is the same.
    std::string key() const;
    std::string prompt() const;
};

}  // namespace quern::lab
