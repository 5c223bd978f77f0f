#pragma once

#include <algorithm>
#include <cstdint>

namespace quern {

/// Tells whether a sequence's grammar masks are quick enough to be computed during its step. All sequences of a step
/// wait for those masks, so a slow grammar must have its next mask ready before it joins one.
class MaskPace {
public:
    bool is_slow() const { return probation_ > 0; }

    void observe(double seconds) {
        constexpr double slow_seconds = 0.002;
        constexpr int32_t longest_probation = 1024;
        if (seconds < slow_seconds) {
            probation_ = std::max(0, probation_ - 1);
            return;
        }
        // Each relapse doubles the probation, so masks that are slow now and then hold up a step ever more rarely.
        if (!is_slow()) next_probation_ = std::min(2 * next_probation_, longest_probation);
        probation_ = next_probation_;
    }

private:
    /// How many quick masks in a row it takes to count as quick again.
    int32_t probation_ = 0;
    int32_t next_probation_ = 1;
};

}  // namespace quern
