#include "app/cpu_assist_choice.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/fail.h"
#include "base/log.h"
#include "bench/expert_costs.h"
#include "device/loader.h"
#include "doctor/verdict_file.h"
#include "engine/planning/plan.h"
#include "engine/planning/planned_operations.h"

namespace quern {
namespace {

// On an H100, the shared GEMV adds 0.3 ms to each generated token of the 35B. A usual turn must win that back.
constexpr int32_t usual_turn_tokens = 256;
constexpr double shared_gemv_seconds_for_token = 0.3e-3;

/// Each of a cache's layers once. Layers without a cache count as one.
std::vector<op::Experts> host_expert_layers(const std::vector<Operation>& operations) {
    std::vector<op::Experts> layers;
    std::set<std::tuple<Buffer, uint64_t, int32_t>> seen;
    for (const Operation& operation : operations) {
        const std::optional<op::Experts> layer = host_experts_of(operation);
        if (layer && seen.emplace(layer->cache.state.buffer, layer->cache.state.offset, layer->cache.layer).second)
            layers.push_back(*layer);
    }
    return layers;
}

/// `layers` are those of one among `cards`.
bool pays_for_shared_gemv(const CpuAssist& assist, const std::vector<op::Experts>& layers, int32_t cards) {
    double saved = 0;
    for (const op::Experts& layer : layers) {
        const CpuAssist::Estimate prompt = assist.estimate(layer, usual_turn_tokens);
        saved += prompt.gpu_alone - prompt.divided;
    }
    return saved >= usual_turn_tokens * shared_gemv_seconds_for_token / cards;
}

ExpertCosts costs_of(const op::Experts& layer, Device& gpu, int32_t threads) {
    const Matrix& up = layer.routed.up.matrix;
    const Matrix& down = layer.routed.down.matrix;
    const std::string key =
        fmt::format("{} by {} in {} and {}{} on {}", down.columns, up.columns, type_info(up.type).name,
                    type_info(down.type).name, is_gated(layer.routed.activation) ? ", gated," : "",
                    open_device("CPU", {.threads = threads})->info().description);
    const DeviceInfo info = gpu.info();
    const Json::json_pointer place = Json::json_pointer("/expert_costs") / key;
    const Json kept = doctor::VerdictFile(info).contents;
    const auto is_kept = [&](const char* name) {
        return kept.contains(place / name) && kept[place / name].is_number();
    };
    if (is_kept("to_fetch") && is_kept("to_read") && is_kept("for_row"))
        return {kept[place / "to_fetch"], kept[place / "to_read"], kept[place / "for_row"]};

    const ExpertCosts costs = bench::time_experts(gpu, threads, layer);
    log::info("an expert reaches {} in {:.0f} µs, and takes the CPU {:.0f} µs and {:.1f} more for each token",
              info.name, 1e6 * costs.to_fetch, 1e6 * costs.to_read, 1e6 * costs.for_row);
    doctor::VerdictFile latest(info);
    if (!latest.contents["expert_costs"].is_object()) latest.contents["expert_costs"] = Json::object();
    latest.contents[place] = {{"to_fetch", costs.to_fetch}, {"to_read", costs.to_read}, {"for_row", costs.for_row}};
    latest.save();
    return costs;
}

/// Returns the GPUs that need the shared GEMV for it.
std::set<std::string> add_costs(EngineSettings& engine, const ModelFile& file) {
    const DeviceSet device_set(engine);
    const Group group(device_set.devices);
    const Plan plan = make_plan(file, engine, device_set, group.devices());
    const bool insists = engine.fit.cpu_assists.value_or(false);
    std::set<std::string> changed;
    for (int32_t index = 0; index < group.size(); ++index) {
        Device& gpu = *group.devices()[index];
        const DeviceInfo info = gpu.info();
        const bool needs_other_gemv = plan.placement.caches_experts() && !info.uses_host_tiles;
        // An integrated GPU has no bus to wait for.
        if (!insists && (info.kind != DeviceKind::gpu || info.integrated)) continue;
        const std::vector<op::Experts> layers = host_expert_layers(planned_operations(file, engine, plan, index, gpu));
        if (layers.empty()) continue;
        const CpuAssist assist{costs_of(layers[0], gpu, engine.device_options.threads), plan.placement.cached_share};
        if (needs_other_gemv && !insists && !pays_for_shared_gemv(assist, layers, group.size())) continue;
        if (needs_other_gemv && engine.device_options.products == Products::fp8)
            fail("it needs the shared GEMV, and fp8 products do not work with that");
        engine.fit.expert_costs[info.name] = assist.costs;
        if (needs_other_gemv) changed.insert(info.name);
    }
    return changed;
}

}  // namespace

void choose_cpu_assist(EngineSettings& engine, const ModelFile& file,
                       const std::function<bool(const EngineSettings&)>& passes_check) {
    engine.fit.expert_costs.clear();
    if (!engine.fit.cpu_assists.value_or(true)) return;
    if (!file.metadata().contains(fmt::format("{}.expert_count", file.architecture()))) return;
    const Placement placement = make_plan(file, engine).placement;
    if (!placement.offloads() || placement.mapped) return;
    EngineSettings assisted = engine;
    try {
        const std::set<std::string> changed = add_costs(assisted, file);
        for (const std::string& name : changed) {
            const auto checked = assisted.split.options.find(name);
            DeviceOptions& options =
                checked != assisted.split.options.end() ? checked->second : assisted.device_options;
            options[KernelFamily::gemv].level = KernelLevel::portable;
        }
        if (!changed.empty()) {
            // Other kernels take other room.
            make_plan(file, assisted);
            if (!passes_check(assisted)) fail("it needs the shared GEMV, which failed its check");
        }
        engine = assisted;
    } catch (const Error& error) {
        log::warning("the CPU does not assist with prompts{}: {}",
                     placement.caches_experts() ? " beside a cache of experts" : "", error.what());
    }
}

}  // namespace quern
