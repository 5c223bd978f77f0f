#pragma once

#include <compare>
#include <cstdint>
#include <limits>

#include "text/schema/dfa.h"

namespace quern::schema {

/// The numbers that a schema admits. Both bounds are inclusive: an exclusive one becomes the next double.
struct NumberRange {
    double lowest = -std::numeric_limits<double>::infinity();
    double highest = std::numeric_limits<double>::infinity();
    int64_t multiple_of = 0;  ///< 0 if fractions are admitted

    bool contains(double value) const;
    auto operator<=>(const NumberRange&) const = default;
};

/// So that an integer fits 64 bits, and a model cannot go on with digits for ever.
inline constexpr int32_t most_digits = 18;
/// Each remainder is a state for each count of digits.
inline constexpr int64_t largest_multiple_of = 1000;

/// The range's numbers in JSON, without exponents. Throws Unenforceable if that takes too many states.
Dfa number_spellings(const NumberRange& range);

}  // namespace quern::schema
