// The child reports in lines that each hold a JSON object: `step` before it starts one, and then `passed`, `measured`
// or, to end a trial, `failure` or `error`.

#include "doctor/trials.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/cancellation.h"
#include "base/child_process.h"
#include "base/dynamic_library.h"
#include "base/fail.h"
#include "base/json.h"
#include "base/parallel.h"
#include "base/system.h"
#include "base/units.h"
#include "device/loader.h"
#include "doctor/int8_verdict.h"
#include "doctor/probes.h"
#include "doctor/suites.h"

namespace quern::doctor {
namespace {

Json to_json(const Trial& trial) {
    Json kernels = Json::array();
    for (const KernelChoice& choice : trial.options.kernels) kernels.push_back({choice.level, choice.tile_shape});
    Json probes = Json::array();
    for (const std::string& probe : trial.probes) probes.push_back(parse_json(probe, "a probe"));
    return {trial.kind, trial.family, kernels, probes};
}

Trial to_trial(const Json& fields) {
    Trial trial{fields.at(0), fields.at(1)};
    if (trial.kind == Trial::Kind::int8_check) trial.options.products = Products::int8;
    for (size_t i = 0; i < kernel_families; ++i)
        trial.options.kernels[i] = {fields.at(2).at(i).at(0), fields.at(2).at(i).at(1)};
    for (const Json& probe : fields.size() > 3 ? fields[3] : Json::array()) trial.probes.push_back(dump(probe));
    return trial;
}

void report(const char* key, const Json& value) {
    fmt::print("{}\n", Json{{key, value}}.dump(-1, ' ', false, Json::error_handler_t::replace));
    std::fflush(stdout);
}

/// Empty if all pass.
std::string first_failure(Device& device, std::span<const Check> checks) {
    for (const Check& check : checks) {
        report("step", check.name);
        if (const std::string difference = first_difference(device, check); !difference.empty())
            return fmt::format("it was wrong in {}: {}", check.name, difference);
    }
    return {};
}

/// Each group counts as one check in the Outcome.
std::vector<std::vector<Check>> groups_of(const Trial& trial, const DeviceInfo& device) {
    std::vector<std::vector<Check>> groups;
    if (trial.kind == Trial::Kind::probes) {
        for (const std::string& probe : trial.probes)
            groups.push_back(checks_of(parse_json(probe, "a probe"), trial.family, device));
    } else if (trial.kind == Trial::Kind::int8_check) {
        groups.push_back(int8_checks());
    } else {
        for (const Check& check : (trial.kind == Trial::Kind::long_check ? long_checks : short_checks)(trial.family))
            groups.push_back({check});
    }
    return groups;
}

/// Returns the failure, if there is one.
std::string perform(const std::string& name, const Trial& trial) {
    report("step", "opening the device");
    const auto device = open_device(name, trial.options);
    if (trial.kind == Trial::Kind::measure) {
        report("step", "the ceilings");
        report("measured", {"bandwidth", 1, measure_bandwidth(*device), 0});
        report("measured", {"matrix rate", 1, 0, measure_matrix_rate(*device)});
    } else if (trial.kind != Trial::Kind::time && trial.kind != Trial::Kind::time_first &&
               trial.kind != Trial::Kind::compile) {
        for (const std::vector<Check>& group : groups_of(trial, device->info())) {
            if (std::string failure = first_failure(*device, group); !failure.empty()) return failure;
            report("passed", true);
        }
        if (trial.kind != Trial::Kind::check_and_time) return {};
    }
    DeviceInfo sized_for = device->info();
    // Two back ends may prefer different batches on one card, and their rates only compare at one size.
    if (trial.kind == Trial::Kind::time) sized_for.preferred_prompt_rows = sized_for.integrated ? 256 : 2048;
    for (const Workload& load : workloads(sized_for)) {
        if (trial.kind != Trial::Kind::measure && load.family != trial.family) continue;
        report("step", load.name);
        if (trial.kind == Trial::Kind::compile) {
            load.compile_on(*device);
            continue;
        }
        report("measured", {load.name, load.seconds_on(*device), load.bytes, load.flops});
        if (trial.kind == Trial::Kind::check_and_time || trial.kind == Trial::Kind::time_first) break;
    }
    return {};
}

Outcome await_outcome(ChildProcess& child, const Patience& patience) {
    Outcome outcome;
    std::string step = "starting";
    while (const auto line = child.read_line(patience.for_step)) {
        throw_if_cancelled(patience.stop);
        // Drivers print too.
        const Json message = Json::parse(*line, nullptr, false);
        if (!message.is_object()) continue;
        step = message.value("step", step);
        outcome.checks += message.contains("passed") ? 1 : 0;
        if (const auto measured = message.find("measured"); measured != message.end()) {
            outcome.measurements.push_back({measured->at(0), measured->at(1), measured->at(2), measured->at(3)});
        }
        outcome.may_pass_later = message.contains("error");
        if (!outcome.may_pass_later && !message.contains("failure")) continue;
        outcome.failure = message[outcome.may_pass_later ? "error" : "failure"];
        return outcome;
    }
    outcome.failure = child.has_ended() ? fmt::format("it crashed in {}", step)
                                        : fmt::format("it hung for {} s in {}", patience.for_step.count(), step);
    return outcome;
}

std::vector<std::string> command_for(const std::string& device, std::span<const Trial> trials) {
    Json listed = Json::array();
    for (const Trial& trial : trials) listed.push_back(to_json(trial));
    return {executable_path(), "doctor", "--trials", Json{{"device", device}, {"trials", listed}}.dump()};
}

/// Each probe, and each family's short checks, as a trial of its own.
std::vector<Trial> pieces_of(const std::vector<Trial>& trials) {
    std::vector<Trial> pieces;
    for (const Trial& trial : trials) {
        if (trial.kind == Trial::Kind::check || trial.kind == Trial::Kind::check_and_time) {
            pieces.push_back({Trial::Kind::check, trial.family, trial.options});
        } else if (trial.kind != Trial::Kind::probes) {
            fail("only short checks and probes can be shared among processes");
        }
        for (const std::string& probe : trial.probes)
            pieces.push_back({trial.kind, trial.family, trial.options, {probe}});
    }
    return pieces;
}

/// Whether all these pieces pass, when they are dealt out among this many processes.
bool pass_together(const std::string& device, const std::vector<Trial>& trials, int32_t processes,
                   const Patience& patience) {
    std::vector<std::vector<Trial>> dealt(processes);
    for (size_t i = 0; i < trials.size(); ++i) {
        std::vector<Trial>& hand = dealt[i % processes];
        // Each trial opens the device again.
        if (!hand.empty() && !trials[i].probes.empty() && hand.back().family == trials[i].family) {
            hand.back().probes.push_back(trials[i].probes[0]);
        } else {
            hand.push_back(trials[i]);
        }
    }
    std::deque<ChildProcess> children;
    for (const std::vector<Trial>& hand : dealt) children.emplace_back(command_for(device, hand));
    std::atomic<bool> passed = true;
    parallel_for(processes, processes, [&](int64_t process) {
        for (size_t i = 0; i < dealt[process].size() && passed; ++i) {
            if (!await_outcome(children[process], patience).failure.empty()) passed = false;
        }
    });
    return passed;
}

}  // namespace

std::vector<Outcome> run_trials_together(const DeviceInfo& device, const std::vector<Trial>& trials,
                                         const Patience& patience, const std::vector<Trial>& timed_later) {
    std::vector<Trial> timings;
    for (const Trial& trial : trials) {
        if (trial.kind == Trial::Kind::check_and_time)
            timings.push_back({Trial::Kind::time_first, trial.family, trial.options});
    }
    std::vector<Trial> pieces = pieces_of(trials);
    std::vector<Trial> timed_ever = timings;
    timed_ever.insert(timed_ever.end(), timed_later.begin(), timed_later.end());
    // Pieces are dealt out in turn. The plain kernels, which end the list and which no check compiles, take longest. In
    // reverse they reach the processes that have no check to make.
    for (auto trial = timed_ever.rbegin(); trial != timed_ever.rend(); ++trial)
        pieces.push_back({Trial::Kind::compile, trial->family, trial->options});
    // Each process takes a driver's context on the card.
    const auto fitting = static_cast<int32_t>(std::clamp<uint64_t>(device.free_bytes / (1536 * mebibyte), 4, 12));
    const int32_t processes = std::min({fitting, physical_cores(), static_cast<int32_t>(pieces.size())});
    // One process's fault can break another on the same card, so only a run alone can say whose it was.
    if (processes < 2 || !pass_together(device.name, pieces, processes, patience))
        return run_trials(device.name, trials, patience);
    const std::vector<Outcome> timed = run_trials(device.name, timings, patience);
    std::vector<Outcome> outcomes;
    outcomes.reserve(trials.size());
    for (auto next = timed.begin(); const Trial& trial : trials) {
        const Outcome passed{.checks = static_cast<int32_t>(trial.probes.size())};
        outcomes.push_back(trial.kind == Trial::Kind::check_and_time ? *next++ : passed);
    }
    return outcomes;
}

std::vector<Outcome> run_trials(const std::string& device, const std::vector<Trial>& trials, const Patience& patience) {
    std::vector<Outcome> outcomes;
    // A failure may leave the driver in any state, so the rest get a new process.
    while (outcomes.size() < trials.size()) {
        ChildProcess child(command_for(device, std::span(trials).subspan(outcomes.size())));
        do {
            outcomes.push_back(await_outcome(child, patience));
        } while (outcomes.size() < trials.size() && outcomes.back().failure.empty());
    }
    return outcomes;
}

void serve_trials(std::string_view request) {
    const Json fields = parse_json(request, "the trials");
    for (const Json& trial : fields.at("trials")) {
        try {
            report("failure", perform(fields.at("device"), to_trial(trial)));
        } catch (const std::exception& error) {
            report("error", error.what());
        }
    }
}

}  // namespace quern::doctor
