#pragma once

#include <vector>

#include "backends/gpu/kernels.h"

namespace quern::gpu {

/// Windows resets a GPU that it cannot interrupt for two seconds. In this many floating-point operations for each
/// multiprocessor, one that manages only 250 GFLOP/s takes 0.8 s.
inline constexpr double most_work_in_launch = 2e11;

/// The shared kernels' attention, cut by queries into launches that stay within `most_work` for each multiprocessor
/// even at the deepest context.
std::vector<Launch> attend_in_short_launches(const AttentionArgs& attention, const DeviceTraits& traits,
                                             double most_work = most_work_in_launch);

}  // namespace quern::gpu
