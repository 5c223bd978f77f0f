#pragma once

#include <cstdint>

#include "backends/hip/api.h"

namespace quern::gpu {

/// What this process holds on the card beyond its budget. Windows moves that to shared memory rather than fail an
/// allocation. Linux fails it, so there this is 0.
uint64_t spilled_bytes(const hip::DeviceProperties& card);

}  // namespace quern::gpu
