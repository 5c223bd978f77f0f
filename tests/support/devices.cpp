#include "support/devices.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "device/loader.h"
#include "device/plugin.h"
#include "doctor/probes.h"

namespace quern::test {

DeviceChoice& chosen_device() {
    static DeviceChoice choice;
    return choice;
}

std::unique_ptr<Device> open_choice(const DeviceChoice& choice) {
    if (choice.plugin.empty()) return open_device(choice.name, choice.options);
    const Plugin plugin(choice.plugin);
    int32_t index = 0;
    while (plugin.list().at(index).name != choice.name) ++index;
    return plugin.open(index, choice.options);
}

Device& tested_device() {
    // Never closed: a driver may be gone by the time that statics are destroyed.
    static Device* const device = open_choice(chosen_device()).release();
    return *device;
}

void expect_conforms(const Check& check) {
    EXPECT_EQ(first_difference(tested_device(), check), "") << check.name;
}

void expect_probe_conforms(const Json& probe, KernelFamily family) {
    const std::vector<Check> checks = checks_of(probe, family, tested_device().info());
    ASSERT_FALSE(checks.empty());
    for (const Check& check : checks) expect_conforms(check);
}

void expect_operation_conforms(const Operation& operation, KernelFamily family) {
    expect_probe_conforms(probes_of({&operation, 1}, 512).at(0), family);
}

}  // namespace quern::test
