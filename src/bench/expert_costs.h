#pragma once

#include "device/device.h"
#include "engine/expert_division.h"

namespace quern::bench {

/// Times experts of the shapes and types of `layer`'s routed ones, whose addresses it does not read. It takes about a
/// second, and about 600 MiB of the host's memory.
ExpertCosts time_experts(Device& gpu, int32_t cpu_threads, const op::Experts& layer);

}  // namespace quern::bench
