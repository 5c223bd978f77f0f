#pragma once

#include <memory>

#include "device/device.h"

namespace quern {

/// A GPU that is not there. It answers for sizes as the shared kernels do, and can run nothing.
std::unique_ptr<Device> make_planning_device(uint64_t memory_bytes, int32_t index);

}  // namespace quern
