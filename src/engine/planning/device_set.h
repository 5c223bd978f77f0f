#pragma once

#include <span>
#include <vector>

#include "device/group/group.h"
#include "engine/settings.h"

namespace quern {

/// The devices that the settings name, in the order in which a batch passes them. The main one is last.
struct DeviceSet {
    DeviceSet() = default;
    explicit DeviceSet(const EngineSettings& settings);
    /// Of these devices, whichever the settings name.
    DeviceSet(const EngineSettings& settings, const std::vector<std::string>& names);

    std::vector<NamedDevice> devices;
    /// Empty where the plan is to balance them.
    std::vector<double> shares;
    /// Empty where each device has its default.
    std::vector<uint64_t> margins;
    bool by_tensor = false;
};

/// How fast each device copies its own memory, as a share of the fastest. Like devices are not measured.
std::vector<double> relative_speeds(std::span<Device* const> devices);

}  // namespace quern
