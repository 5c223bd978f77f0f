// The row counts at which a probe is tried: on both sides of each place where a back end changes kernels.

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "doctor/int8_verdict.h"
#include "doctor/probe_scenarios.h"
#include "doctor/probes.h"

namespace quern::doctor {
namespace {

/// They are padded as the engine pads them.
std::vector<RowCase> batches_for(ProbeScenario::Work work) {
    using enum ProbeScenario::Work;
    using enum RowKind;
    if (work == sample) return {{generated, 1, 0}, {generated, 6, 2}};
    if (work == drafts) return {{generated, 8, 0}, {generated, 19, 13}};
    if (work == rows) return {{generated, 1, 0}, {generated, 17, 15}, {prompt, 65, 63}};
    std::vector<RowCase> batches{{generated, 1, 0},  {generated, 2, 0},   {generated, 3, 1},  {generated, 7, 1},
                                 {generated, 16, 0}, {generated, 17, 15}, {generated, 64, 0}, {prompt, 3, 1},
                                 {prompt, 5, 3},     {prompt, 13, 3},     {prompt, 17, 15},   {prompt, 64, 0},
                                 {prompt, 65, 63}};
    if (work != head) batches.push_back({prompt, 200, 56});
    if (work == product) batches.insert(batches.end(), {{prompt, 450, 62}, {prompt, most_checked_rows - 40, 40}});
    return batches;
}

KernelFamily family_of(ProbeScenario::Work work, const RowCase& batch) {
    if (work == ProbeScenario::Work::attention) return KernelFamily::attention;
    if (work == ProbeScenario::Work::delta_net) return KernelFamily::delta_net;
    // The GEMV's level also chooses the layout of weights and activations, which the other operations share.
    // Back ends differ in how short a prompt they give to the GEMM, and generated rows reach every GEMV.
    const bool takes_gemm = work == ProbeScenario::Work::product && batch.kind == RowKind::prompt;
    return takes_gemm ? KernelFamily::gemm : KernelFamily::gemv;
}

std::string title_of(const Json& probe) {
    std::string title = probe.at("operation");
    const char* joint = " in ";
    for (const Json& type : probe.value("types", Json::array()))
        title += std::exchange(joint, ", ") + type.get<std::string>();
    if (probe.contains("head_size"))
        title += fmt::format(" with heads of {} in {}", dump(probe["head_size"]), probe.value("key_type", ""));
    return title;
}

double tolerance_of(const Json& probe, const ProbeScenario& scenario, const DeviceInfo& device) {
    const double usual = after_roundings(scenario.roundings);
    const std::string key_type = probe.value("key_type", "");
    const bool may_round_queries = device.rounds_queries && probe.value("head_size", 0) != 96;
    if (!may_round_queries || (key_type != "q8_0" && key_type != "q4_0")) return usual;
    // Each query has one scale.
    const double query_error = after_rounding_to_bytes();
    // A score errs by that fraction of the scores' root mean square, and its error is the relative error of its weight.
    // The scores are largest where queries and keys both have a bias of 0.3 and a RoPE magnitude of 1.25.
    constexpr double score_size = (1 + 0.3 * 0.3) * 1.25 * 1.25;
    return std::hypot(usual, query_error * score_size);
}

}  // namespace

std::vector<Check> checks_of(const Json& probe, KernelFamily family, const DeviceInfo& device) {
    const ProbeScenario& scenario = scenario_for(probe);
    std::vector<Check> checks;
    int32_t largest_prompt = 0;
    for (const RowCase& batch : batches_for(scenario.work)) {
        const bool is_prompt = batch.kind == RowKind::prompt;
        if (is_prompt &&
            std::exchange(largest_prompt, batch.rows + batch.padding) >= probe.value("most_rows", INT32_MAX))
            break;
        // Fewer rows meet the host's matrices on the CPU.
        const bool on_the_cpu = scenario.work == ProbeScenario::Work::product && probe.contains("on_host") &&
                                batch.rows <= max_generated_rows;
        if (on_the_cpu || family_of(scenario.work, batch) != family) continue;
        checks.push_back(
            {fmt::format("{} for {} {} rows", title_of(probe), batch.rows, is_prompt ? "prompt" : "generated"),
             [run = scenario.run, probe, batch](Rig& rig) { run(rig, probe, batch); },
             tolerance_of(probe, scenario, device)});
    }
    return checks;
}

}  // namespace quern::doctor
