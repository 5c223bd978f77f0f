#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "app/values.h"
#include "cli/commands.h"
#include "device/loader.h"
#include "doctor/report.h"

namespace quern::cli {

int devices_command(Arguments arguments) {
    bool as_json = false;
    parse_arguments({"quern devices",
                     "Lists the names that -dev takes. The first is the default.",
                     {{"-o, --output", "text|json", "Default: text.",
                       [&](std::string_view v) { as_json = parse_choice(v, "text|json") == "json"; }}}},
                    arguments);
    if (as_json) {
        fmt::print("{}\n", dump(doctor::examine({.lists_only = true}), 2));
        return 0;
    }
    const DeviceList list = list_devices();
    fmt::print("Available devices:\n");
    for (const auto& device : list.devices) {
        fmt::print("  {}: {} ({} MiB, {} MiB free)\n", device.name, device.description, device.total_bytes >> 20,
                   device.free_bytes >> 20);
    }
    if (!list.missing.empty()) fmt::print("Not available:\n");
    for (const auto& backend : list.missing) fmt::print("  {}: {}\n", backend.name, backend.reason);
    return 0;
}

}  // namespace quern::cli
