#pragma once

#include <array>
#include <chrono>
#include <string>

#include "device/device.h"

/// Which kernels a device may use. They are tried once for each device, driver and build, and the result is kept.
namespace quern::doctor {

struct FamilyVerdict {
    KernelChoice choice;
    /// Why a better level was refused; empty if none was.
    std::string fault;
    /// Not even the plain kernels work.
    bool unusable = false;
};

struct Verdict {
    std::array<FamilyVerdict, kernel_families> families;

    /// The options with these kernels, unless they ask for a lower level already.
    DeviceOptions applied_to(DeviceOptions options) const;
};

/// Tries the kernels, and keeps the result in place of all earlier ones, unless an error left the device unusable.
Verdict judge(const DeviceInfo& device, std::chrono::seconds patience);

/// Whether a verdict is kept.
bool is_judged(const DeviceInfo& device);

/// Applies the verdict that is kept, or else a new one. It warns of each kernel that was replaced, and throws an Error
/// if the device is unusable.
DeviceOptions checked_options(const DeviceInfo& device, const DeviceOptions& wanted, std::chrono::seconds patience);

}  // namespace quern::doctor
