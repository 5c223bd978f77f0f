#include "doctor/report.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "doctor/hardware.h"
#include "doctor/trials.h"
#include "doctor/verdict.h"

namespace quern::doctor {
namespace {

Json measurements_of(const Outcome& outcome) {
    if (!outcome.failure.empty()) return {{"failure", outcome.failure}};
    const double bandwidth = outcome.measurements[0].bytes;
    const double rate = outcome.measurements[1].flops;
    Json kernels = Json::array();
    for (const Measurement& measurement : std::span(outcome.measurements).subspan(2)) {
        kernels.push_back({{"name", measurement.name},
                           {"seconds", measurement.seconds},
                           {"bandwidth_share", measurement.bytes / measurement.seconds / bandwidth},
                           {"matrix_rate_share", measurement.flops / measurement.seconds / rate}});
    }
    return {{"bytes_per_second", bandwidth}, {"operations_per_second", rate}, {"kernels", kernels}};
}

Json examine_device(const DeviceInfo& device, const Examination& examination) {
    log::info("checking {}", device.name);
    const Verdict verdict = judge(device, examination.patience);
    bool healthy = true;
    Json result{{"kernels", Json::object()}};
    std::vector<Trial> trials;
    for (size_t i = 0; i < kernel_families; ++i) {
        const FamilyVerdict& family_verdict = verdict.families[i];
        const auto family = static_cast<KernelFamily>(i);
        result["kernels"][name_of(family)] = {
            {"level", family_verdict.unusable ? "none" : name_of(family_verdict.choice.level)},
            {"tile_shape", family_verdict.choice.tile_shape},
            {"fault", family_verdict.fault}};
        healthy = healthy && !family_verdict.unusable;
        trials.push_back({Trial::Kind::long_check, family, verdict.applied_to({})});
    }
    if (healthy && !examination.quick) {
        trials.push_back({Trial::Kind::measure, {}, verdict.applied_to({})});
        const std::vector<Outcome> outcomes = run_trials(device.name, trials, examination.patience);
        for (size_t i = 0; i < kernel_families; ++i) {
            result["kernels"][name_of(trials[i].family)]["long_checks"] = {{"passed", outcomes[i].checks},
                                                                           {"failure", outcomes[i].failure}};
            healthy = healthy && outcomes[i].failure.empty();
        }
        result["speed"] = measurements_of(outcomes.back());
    }
    result["healthy"] = healthy;
    return result;
}

std::string text_of(const Json& value) {
    return value.get<std::string>();
}

std::string device_text(const Json& device) {
    std::string text = fmt::format("\n{}: {}, {} ({} free)\n", text_of(device["name"]), text_of(device["description"]),
                                   format_bytes(device["total_bytes"]), format_bytes(device["free_bytes"]));
    for (const char* key : {"driver", "advice"}) {
        if (!text_of(device[key]).empty()) text += fmt::format("  {}: {}\n", key, text_of(device[key]));
    }
    if (!device.contains("kernels")) return text + "  not examined\n";
    for (const auto& [name, family] : device["kernels"].items()) {
        text +=
            fmt::format("  {:<16} {}, tile shape {}", name, text_of(family["level"]), family["tile_shape"].get<int>());
        if (family.contains("long_checks")) {
            const std::string failure = family["long_checks"]["failure"];
            text += failure.empty() ? fmt::format("; {} long checks passed", family["long_checks"]["passed"].get<int>())
                                    : "; FAILED: " + failure;
        }
        text +=
            text_of(family["fault"]).empty() ? "\n" : fmt::format("; refused a kernel: {}\n", text_of(family["fault"]));
    }
    if (!device.contains("speed")) return text;
    const Json& speed = device["speed"];
    if (speed.contains("failure")) return text + fmt::format("  not measured: {}\n", text_of(speed["failure"]));
    text +=
        fmt::format("  copies {:.0f} GB/s, and multiplies at {:.2f} TFLOP/s\n  {:<34} {:>9} {:>10} {:>12}\n",
                    speed["bytes_per_second"].get<double>() / 1e9, speed["operations_per_second"].get<double>() / 1e12,
                    "work, rows", "ms", "bandwidth", "matrix rate");
    for (const Json& timing : speed["kernels"]) {
        text += fmt::format("  {:<34} {:>9.3f} {:>9.0f}% {:>11.0f}%\n", text_of(timing["name"]),
                            1e3 * timing["seconds"].get<double>(), 100 * timing["bandwidth_share"].get<double>(),
                            100 * timing["matrix_rate_share"].get<double>());
    }
    return text;
}

}  // namespace

Json examine(const Examination& examination) {
    const DeviceList list = list_devices();
    std::vector<std::string> named;
    for (const std::string& name : examination.devices) named.emplace_back(find_device(name).name);
    Json report{{"system", system_description()}, {"healthy", true}};
    for (const char* key : {"devices", "missing", "unused_gpus"}) report[key] = Json::array();
    for (const DeviceInfo& device : list.devices) {
        Json entry{{"name", device.name},     {"description", device.description}, {"driver", device.driver},
                   {"advice", device.advice}, {"total_bytes", device.total_bytes}, {"free_bytes", device.free_bytes}};
        entry["kind"] = device.kind == DeviceKind::gpu ? "gpu" : device.kind == DeviceKind::cpu ? "cpu" : "emulated";
        if (!examination.lists_only && (named.empty() ? device.kind != DeviceKind::emulated
                                                      : std::count(named.begin(), named.end(), device.name) > 0)) {
            entry.update(examine_device(device, examination));
            if (entry["healthy"] == false) report["healthy"] = false;
        }
        report["devices"].push_back(std::move(entry));
    }
    for (const MissingBackend& backend : list.missing)
        report["missing"].push_back({{"name", backend.name}, {"reason", backend.reason}, {"fix", fix_for(backend)}});
    for (const UnusedGpu& gpu : unused_gpus(list)) {
        report["unused_gpus"].push_back({{"vendor", gpu.vendor}, {"bus_address", gpu.bus_address}, {"fix", gpu.fix}});
    }
    return report;
}

std::string report_text(const Json& report) {
    std::string text = fmt::format("quern {} on {}\n", report.value("version", ""), text_of(report["system"]));
    for (const Json& device : report["devices"]) text += device_text(device);
    for (const Json& backend : report["missing"]) {
        text += fmt::format("\n{}: {}\n  to use it: {}\n", text_of(backend["name"]), text_of(backend["reason"]),
                            text_of(backend["fix"]));
    }
    for (const Json& gpu : report["unused_gpus"]) {
        text += fmt::format("\nThe {} GPU at {} is unused: {}\n", text_of(gpu["vendor"]), text_of(gpu["bus_address"]),
                            text_of(gpu["fix"]));
    }
    return text + (report["healthy"] == true ? "\nEvery device that was examined gives right answers.\n"
                                             : "\nA device failed. Please report this text.\n");
}

}  // namespace quern::doctor
