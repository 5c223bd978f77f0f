#include "engine/planning/device_set.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <sstream>

#include "base/fail.h"
#include "base/system.h"
#include "base/units.h"
#include "device/group/cluster.h"
#include "device/loader.h"

namespace quern {
namespace {

std::vector<std::string> names_of(const std::string& list) {
    std::vector<std::string> names;
    std::istringstream stream(list);
    for (std::string name; std::getline(stream, name, ',');) names.push_back(name);
    if (names.empty()) names.emplace_back();
    if (cluster::size() == 1) {
        for (std::string& name : names) name = find_device(name).name;
    } else if (names.size() == 1) {
        names.resize(cluster::size(), std::string(names[0]));
    } else if (std::ssize(names) != cluster::size()) {
        fail("-dev names {} devices for {} MPI ranks; name one for all, or one for each", names.size(),
             cluster::size());
    }
    return names;
}

size_t main_of(const std::vector<std::string>& names, const SplitSettings& split) {
    if (!split.main_name.empty()) {
        const auto found = std::find(names.rbegin(), names.rend(), find_device(split.main_name).name);
        if (found == names.rend()) fail("--output-device {} is not among the devices in use", split.main_name);
        return names.rend() - found - 1;
    }
    if (split.main_index >= std::ssize(names))
        fail("-mg is {}, but the devices are numbered from 0 to {}", *split.main_index, names.size() - 1);
    return split.main_index.value_or(split.mode == SplitSettings::Mode::none ? 0 : names.size() - 1);
}

double copy_rate(Device& device) {
    // Past any cache.
    const uint64_t bytes = std::min(256 * mebibyte, device.info().free_bytes / 4);
    const Address place{device.allocate(2 * bytes)};
    std::chrono::duration<double> best = std::chrono::hours(1);
    for (int32_t round = 0; round < 4; ++round) {
        const auto start = std::chrono::steady_clock::now();
        device.copy(place + (round % 2 == 0 ? bytes : 0), place + (round % 2 == 0 ? 0 : bytes), bytes);
        device.wait(device.fence());
        best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
    }
    device.release(place.buffer);
    return static_cast<double>(bytes) / best.count();
}

}  // namespace

DeviceSet::DeviceSet(const EngineSettings& settings) : DeviceSet(settings, names_of(settings.device)) {}

DeviceSet::DeviceSet(const EngineSettings& settings, const std::vector<std::string>& names) {
    const SplitSettings& split = settings.split;
    // One device takes everything, whatever a command line for several says.
    const bool alone = names.size() == 1;
    const size_t main = alone ? 0 : main_of(names, split);
    if (!alone && split.shares.size() > names.size())
        fail("-ts has {} shares for {} devices", split.shares.size(), names.size());
    const auto add = [&](size_t i) {
        if (!alone && split.mode == SplitSettings::Mode::none && i != main) return;
        if (!alone && split.mode != SplitSettings::Mode::none && !split.shares.empty()) {
            const double share = i < split.shares.size() ? split.shares[i] : 0;
            if (share == 0 && !(i == main && (split.main_index || !split.main_name.empty()))) return;
            shares.push_back(share);
        }
        if (const auto& asked = settings.fit.margins; !asked.empty())
            margins.push_back(asked[std::min(i, asked.size() - 1)]);
        const auto special = split.options.find(names[i]);
        devices.push_back({names[i], special == split.options.end() ? settings.device_options : special->second});
    };
    for (size_t i = 0; i < names.size(); ++i) {
        if (i != main) add(i);
    }
    add(main);
    if (cluster::size() > 1 && (devices.size() != names.size() || main + 1 != names.size()))
        fail(
            "under MPI every rank takes part, and the last samples the tokens; leave out -sm none, -mg and shares of "
            "0");
    by_tensor = split.mode == SplitSettings::Mode::tensor && devices.size() > 1;
    const auto cpus = static_cast<int32_t>(std::ranges::count(devices, "CPU", &NamedDevice::name));
    for (NamedDevice& device : devices) {
        if (cluster::size() == 1 && cpus > 1 && device.options.threads == 0)
            device.options.threads = std::max(1, physical_cores() / cpus);
    }
}

std::vector<double> relative_speeds(std::span<Device* const> devices) {
    std::vector<double> speeds(devices.size(), 1);
    const std::string first = devices[0]->info().description;
    if (std::ranges::all_of(devices, [&](const Device* device) { return device->info().description == first; }))
        return speeds;
    std::ranges::transform(devices, speeds.begin(), [](Device* device) { return copy_rate(*device); });
    const double fastest = std::ranges::max(speeds);
    // Coarse steps give the same plan at each start.
    for (double& speed : speeds) speed = std::exp2(std::round(4 * std::log2(speed / fastest)) / 4);
    return speeds;
}

}  // namespace quern
