#pragma once

#include <string>
#include <vector>

#include "device/loader.h"

/// What the machine has that no back end offers, and what to do about it.
namespace quern::doctor {

struct UnusedGpu {
    std::string vendor;
    std::string bus_address;
    std::string fix;
};

std::vector<UnusedGpu> unused_gpus(const DeviceList& list, const std::string& pci_folder = "/sys/bus/pci/devices");

/// The vendor's own back end for a card, if it was built but could not start.
const MissingBackend* failed_backend_for(const DeviceInfo& card, const DeviceList& list,
                                         const std::string& pci_folder = "/sys/bus/pci/devices");

/// What a back end needs.
std::string_view fix_for(const MissingBackend& backend);

}  // namespace quern::doctor
