#pragma once

#include <algorithm>
#include <span>

namespace quern::gpu {

/// Which of the `compiled` architectures the driver runs on a card of this compute capability, or 0 if none. Each has
/// PTX, which serves every later card, except 90: that is sm_90a, for Hopper alone.
constexpr int architecture_for(int capability, std::span<const int> compiled) {
    int newest = 0;
    for (const int architecture : compiled) {
        if (architecture == 90 ? capability == 90 : architecture <= capability) newest = std::max(newest, architecture);
    }
    return newest;
}

}  // namespace quern::gpu
