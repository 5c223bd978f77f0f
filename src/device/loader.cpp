#include "device/loader.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "backends/cpu/backend.h"
#include "backends/planning/device.h"
#include "backends/reference/backend.h"
#include "base/dynamic_library.h"
#include "base/fail.h"
#include "base/files.h"
#include "device/plugin.h"

namespace quern {
namespace {

/// A back end whose devices' names begin with `name`. It is built in, or else it is a plug-in.
struct Family {
    std::string_view name;
    Backend (*built_in)() = nullptr;
    std::string_view library;

    std::vector<DeviceInfo> list() const { return built_in != nullptr ? built_in().list() : load().list(); }

    std::unique_ptr<Device> open(int32_t index, const DeviceOptions& options) const {
        return built_in != nullptr ? built_in().open(index, options) : load().open(index, options);
    }

    std::string code_path() const { return built_in != nullptr ? executable_path() : plugin_path(library); }

    Plugin load() const {
        const std::string path = code_path();
        if (!is_file(path))
            fail("not built (there is no {}; configure with -DQUERN_{}=ON)", path, name == "Vulkan" ? "VULKAN" : name);
        return Plugin(path);
    }
};

constexpr std::array families{
    Family{.name = "CUDA", .library = "cuda"},      Family{.name = "HIP", .library = "hip"},
    Family{.name = "SYCL", .library = "sycl"},      Family{.name = "Vulkan", .library = "vulkan"},
    Family{.name = "CPU", .built_in = cpu_backend}, Family{.name = "Reference", .built_in = reference_backend},
};

bool equal_ignoring_case(std::string_view a, std::string_view b) {
    const auto same = [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); };
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), same);
}

std::string joined_names(const std::vector<DeviceInfo>& devices) {
    std::string names;
    for (const auto& device : devices) names += fmt::format("{}{}", names.empty() ? "" : ", ", device.name);
    return names.empty() ? "none" : names;
}

std::string best_device_name() {
    const DeviceList found = list_devices();
    if (!found.devices.empty() && found.devices.front().kind != DeviceKind::emulated) return found.devices.front().name;
    std::string reasons;
    for (const auto& missing : found.missing) reasons += fmt::format("; {}: {}", missing.name, missing.reason);
    fail("no device can be used{}", reasons);
}

struct Found {
    const Family& family;
    int32_t index;
    DeviceInfo info;
};

Found find(std::string_view name) {
    if (name.empty()) return find(best_device_name());
    // It is llama.cpp's name for the same devices.
    constexpr std::string_view rocm = "ROCm";
    if (equal_ignoring_case(name.substr(0, rocm.size()), rocm))
        return find(fmt::format("HIP{}", name.substr(rocm.size())));
    for (const Family& family : families) {
        if (!equal_ignoring_case(name.substr(0, family.name.size()), family.name)) continue;
        std::vector<DeviceInfo> devices;
        try {
            devices = family.list();
        } catch (const Error& error) {
            fail("device {} is not available: {}", name, error.what());
        }
        for (size_t index = 0; index < devices.size(); ++index) {
            if (equal_ignoring_case(name, devices[index].name))
                return {family, static_cast<int32_t>(index), devices[index]};
        }
    }
    fail("there is no device '{}' (devices: {})", name, joined_names(list_devices().devices));
}

}  // namespace

DeviceList list_devices() {
    DeviceList found;
    for (const Family& family : families) {
        try {
            const std::vector<DeviceInfo> devices = family.list();
            if (devices.empty()) fail("no device found");
            found.devices.insert(found.devices.end(), devices.begin(), devices.end());
        } catch (const Error& error) {
            found.missing.push_back({std::string(family.name), error.what(), is_file(family.code_path())});
        }
    }
    // A vendor's own back end comes before Vulkan's view of the same card.
    const auto rank = [&, listed = found.devices](const DeviceInfo& device) {
        const bool gpu = device.kind == DeviceKind::gpu;
        const auto first_view = std::ranges::find_if(listed, [&](const DeviceInfo& other) {
            return std::string_view(other.name) == device.name ||
                   (other.kind == device.kind && other.integrated == device.integrated &&
                    may_be_one_card(other, device));
        });
        const bool again = gpu && std::string_view(first_view->name) != device.name;
        return std::tuple(device.kind, device.integrated, again, gpu ? UINT64_MAX - device.free_bytes : 0);
    };
    std::stable_sort(found.devices.begin(), found.devices.end(),
                     [&](const DeviceInfo& a, const DeviceInfo& b) { return rank(a) < rank(b); });
    return found;
}

bool may_be_one_card(const DeviceInfo& first, const DeviceInfo& second) {
    if (first.bus_address[0] != 0 && second.bus_address[0] != 0)
        return std::string_view(first.bus_address) == second.bus_address;
    // Without addresses, only one back end's devices are known to be different cards.
    return first.name[0] != second.name[0];
}

std::vector<DeviceInfo> distinct_cards(const std::vector<DeviceInfo>& devices) {
    std::vector<DeviceInfo> cards;
    for (const DeviceInfo& device : devices) {
        const auto is_the_same = [&](const DeviceInfo& other) { return may_be_one_card(device, other); };
        if (device.kind == DeviceKind::gpu && !device.integrated && std::ranges::none_of(cards, is_the_same))
            cards.push_back(device);
    }
    return cards;
}

DeviceInfo find_device(std::string_view name) {
    return find(name).info;
}

std::unique_ptr<Device> open_planning_device(uint64_t memory_bytes, int32_t index) {
    return make_planning_device(memory_bytes, index);
}

std::string code_path(std::string_view name) {
    return find(name).family.code_path();
}

std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options) {
    const Found found = find(name);
    return found.family.open(found.index, options);
}

}  // namespace quern
