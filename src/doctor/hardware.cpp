#include "doctor/hardware.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

namespace quern::doctor {
namespace {

struct Needs {
    std::string_view backend;
    std::string_view vendor;
    std::string_view vendor_id;
    std::string_view fix;
};

constexpr std::array<Needs, 4> all_needs{{
    {"CUDA", "NVIDIA", "0x10de", "install NVIDIA's driver and the CUDA toolkit, and build again with scripts/run"},
    {"HIP", "AMD", "0x1002",
     "install ROCm 6 or 7 and join the group 'render'; in a checkout, build again with scripts/run"},
    {"SYCL", "Intel", "0x8086",
     "install Intel's compute runtime and oneAPI's icpx, join the group 'render', and build again with scripts/run"},
    {"Vulkan", "", "",
     "install a Vulkan 1.3 driver (Debian: mesa-vulkan-drivers, or NVIDIA's own), and build again with scripts/run"},
}};

std::string first_word(const std::filesystem::path& path) {
    std::string word;
    std::ifstream(path) >> word;
    return word;
}

}  // namespace

std::vector<UnusedGpu> unused_gpus(const DeviceList& list, const std::string& pci_folder) {
    std::vector<UnusedGpu> unused;
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(pci_folder, absent)) {
        const std::string address = entry.path().filename().string();
        // A GPU that does not tell its address may be any of them.
        const auto may_be_it = [&](const DeviceInfo& listed) {
            return listed.kind == DeviceKind::gpu && (listed.bus_address[0] == 0 || listed.bus_address == address);
        };
        const bool is_display = first_word(entry.path() / "class").starts_with("0x03");
        if (!is_display || std::any_of(list.devices.begin(), list.devices.end(), may_be_it)) continue;
        const std::string vendor = first_word(entry.path() / "vendor");
        for (const Needs& needs : all_needs) {
            if (!vendor.empty() && needs.vendor_id == vendor) {
                unused.push_back(
                    {std::string(needs.vendor), address, fmt::format("{}; or {}", needs.fix, all_needs.back().fix)});
            }
        }
    }
    return unused;
}

const MissingBackend* failed_backend_for(const DeviceInfo& card, const DeviceList& list,
                                         const std::string& pci_folder) {
    const std::string vendor = first_word(std::filesystem::path(pci_folder) / card.bus_address / "vendor");
    for (const Needs& needs : all_needs) {
        const auto missing = std::ranges::find(list.missing, needs.backend, &MissingBackend::name);
        if (!vendor.empty() && needs.vendor_id == vendor && missing != list.missing.end() && missing->built)
            return &*missing;
    }
    return nullptr;
}

std::string_view fix_for(const MissingBackend& backend) {
    const auto found = std::find_if(all_needs.begin(), all_needs.end(),
                                    [&](const Needs& candidate) { return candidate.backend == backend.name; });
    return found != all_needs.end() ? found->fix : "use another device";
}

}  // namespace quern::doctor
