#include "app/expert_cache_choice.h"

#include <algorithm>

#include "app/cpu_assist_choice.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/units.h"
#include "bench/placement_speeds.h"
#include "device/loader.h"
#include "doctor/verdict_file.h"
#include "engine/cache/identity.h"
#include "engine/planning/plan.h"

namespace quern {
namespace {

/// The two differ only in rounding, which may change a choice of experts. Wrong weights would cost far more.
constexpr double most_cached_divergence = 0.05;
/// Pinned memory cannot be swapped out, so a default leaves some of what is free.
constexpr double most_cached_host_share = 0.9;

Json time_both_placements(const ModelFile& file, const EngineSettings& in_layers, const EngineSettings& cached,
                          int32_t most_rows) {
    log::info("timing a cache of experts against whole layers on the host, once for this model, driver and build");
    const bench::PlacementSpeeds usual = bench::time_placement(file, in_layers, most_rows);
    const bench::PlacementSpeeds found = bench::time_placement(file, cached, most_rows);
    const double divergence = bench::divergence_between(found, usual);
    const bool agrees = divergence <= most_cached_divergence;
    if (!agrees) log::warning("a cache of experts changed the model's predictions, by a mean KL of {:.3f}", divergence);
    const bool takes_cache = agrees && bench::cache_pays(found, usual);
    log::info(
        "{}: in tokens/s, the cache decoded {:.0f} against {:.0f}, read short prompts at {:.0f} against {:.0f}, and "
        "long ones at {:.0f} against {:.0f}",
        takes_cache ? "experts go through a cache" : "whole layers stay on the host", found.decode, usual.decode,
        found.short_prompt, usual.short_prompt, found.long_prompt, usual.long_prompt);
    return {{"cache", takes_cache},
            {"decode", found.decode / usual.decode},
            {"prompts", found.prompt_speed_against(usual)},
            {"divergence", divergence}};
}

const char* assistance_of(const EngineSettings& engine) {
    return engine.fit.expert_costs.empty() ? "never" : engine.fit.cpu_assists.value_or(false) ? "always" : "if faster";
}

/// It also settles whether the CPU assists `cached`.
bool expert_cache_pays(const EngineSettings& engine, EngineSettings& cached, const ModelFile& file,
                       const std::function<bool(const EngineSettings&)>& passes_check) {
    const Plan usual = make_plan(file, engine);
    if (!usual.placement.offloads()) return false;
    const Plan plan = make_plan(file, cached);
    if (!plan.placement.caches_experts()) return false;
    const DevicePlan& host = plan.devices.back();
    if (static_cast<double>(host.bytes()) > most_cached_host_share * static_cast<double>(host.budget_bytes))
        fail("it would take {} of the {} that the host has free", format_bytes(host.bytes()),
             format_bytes(host.budget_bytes));

    choose_cpu_assist(cached, file, passes_check);
    // A cache of about the same size gets the same verdict, since the free memory varies from load to load.
    const std::string key = fmt::format("{} on {} with {} threads and a cache of {:.1f}, assisted {} and {}",
                                        file_identity(file).hex(), engine.device, engine.device_options.threads,
                                        plan.placement.cached_share, assistance_of(engine), assistance_of(cached));
    const Json::json_pointer place = Json::json_pointer("/expert_cache") / key;
    const DeviceInfo first_gpu = find_device(engine.split.options.begin()->first);
    const Json kept = doctor::VerdictFile(first_gpu).contents;
    const bool is_decided = kept.contains(place / "cache");
    if (is_decided && kept[place / "cache"] != true) {
        log::info("whole layers stay on the host, as this model's first load chose");
        return false;
    }
    if (!passes_check(cached)) fail("its kernels failed their check");
    if (is_decided) {
        log::info("experts go through a cache, as this model's first load chose");
        return true;
    }
    const Json verdict = time_both_placements(file, engine, cached,
                                              std::min({usual.capacity.prompt_rows, usual.capacity.context,
                                                        plan.capacity.prompt_rows, plan.capacity.context}));
    // Another process may have saved the file meanwhile.
    doctor::VerdictFile latest(first_gpu);
    if (!latest.contents["expert_cache"].is_object()) latest.contents["expert_cache"] = Json::object();
    latest.contents[place] = verdict;
    latest.save();
    return verdict["cache"];
}

}  // namespace

void choose_expert_cache(EngineSettings& engine, const ModelFile& file,
                         const std::function<bool(const EngineSettings&)>& passes_check) {
    const FitSettings& fit = engine.fit;
    if (fit.caches_experts || fit.cached_expert_share > 0 || engine.split.options.empty()) return;
    if (!file.metadata().contains(fmt::format("{}.expert_count", file.architecture()))) return;
    EngineSettings cached = engine;
    cached.fit.caches_experts = true;
    try {
        if (expert_cache_pays(engine, cached, file, passes_check)) engine = cached;
    } catch (const Error& error) {
        log::info("whole layers stay on the host, since a cache of experts could not be used: {}", error.what());
    }
}

}  // namespace quern
