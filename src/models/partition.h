#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace quern {

struct Range {
    int64_t first = 0;
    int64_t count = 0;

    constexpr int64_t end() const { return first + count; }
    constexpr bool contains(int64_t index) const { return index >= first && index < end(); }
    constexpr Range operator*(int64_t size) const { return {first * size, count * size}; }
};

/// What they hold is taken in this order.
using Ranges = std::vector<Range>;

inline int64_t count_of(const Ranges& ranges) {
    int64_t count = 0;
    for (const Range& range : ranges) count += range.count;
    return count;
}

inline Ranges operator*(Ranges ranges, int64_t size) {
    for (Range& range : ranges) range = range * size;
    return ranges;
}

/// One device's part of a model: some layers, or a slice of every layer. The last device is the main one, which samples
/// the tokens and runs the drafter.
struct Partition {
    int32_t index = 0;
    bool by_tensor = false;
    /// Device i has the part from cuts[i] to cuts[i + 1].
    std::vector<double> cuts{0, 1};
    /// Whether a drafter on the main device needs the whole of these.
    bool lends_embedding = false;
    bool lends_head = false;

    int32_t count() const { return static_cast<int32_t>(cuts.size()) - 1; }
    bool is_main() const { return index == count() - 1; }
    bool embeds() const { return by_tensor ? is_main() : index == 0; }

    /// This device's part of `units` things that cannot be divided, such as heads. Where the cuts fall inside units,
    /// some device gets one more; over successive values of `turn`, such as layers, each gets it equally often.
    Range of(int64_t units, int32_t turn = 0) const {
        // Multiples of the golden ratio spread evenly over 0 to 1, however few are taken.
        constexpr double golden_ratio = 0.6180339887;
        const double spread = std::fmod(0.5 + golden_ratio * turn, 1.0);
        // Away from 0 and 1, so that a cut which falls between two units stays there despite rounding.
        const double phase = 0.01 + 0.98 * spread;
        const auto at = [&](int32_t cut) {
            return static_cast<int64_t>(cuts[cut] * static_cast<double>(units) + phase);
        };
        return {at(index), at(index + 1) - at(index)};
    }
    Range layers(int32_t all) const { return by_tensor ? Range{0, all} : of(all); }
};

}  // namespace quern
