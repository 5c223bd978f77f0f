#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "device/device.h"

/// Finds back ends: the built-in ones, and the plug-ins `libquern-NAME.so` beside the executable.
namespace quern {

struct MissingBackend {
    std::string name;
    std::string reason;
    bool built = false;
};

struct DeviceList {
    /// Best first: cards by free memory, then integrated GPUs, then the CPU, then emulated devices.
    std::vector<DeviceInfo> devices;
    std::vector<MissingBackend> missing;
};

DeviceList list_devices();

/// Whether two back ends may be offering the same card.
bool may_be_one_card(const DeviceInfo& first, const DeviceInfo& second);

/// Each discrete card once, under the first back end that offers it.
std::vector<DeviceInfo> distinct_cards(const std::vector<DeviceInfo>& devices);

// A name may be in any letter case, and ROCm0 means HIP0. An empty one means the best device.
DeviceInfo find_device(std::string_view name);
/// The plug-in or the program that holds the device's kernels.
std::string code_path(std::string_view name);
std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options);

/// A GPU of this size that the machine need not have, to plan for.
std::unique_ptr<Device> open_planning_device(uint64_t memory_bytes, int32_t index);

}  // namespace quern
