#include "app/plan_report.h"

#include <nlohmann/json.hpp>

#include "app/device_choice.h"
#include "app/open_model.h"
#include "base/fail.h"
#include "device/loader.h"

namespace quern {

Plan plan_for(Settings settings, std::span<const uint64_t> card_bytes) {
    settings.model.hub.offline = true;
    settings.model.hub.why_offline = "a plan downloads nothing";
    const ModelFile file = open_model(settings);
    EngineSettings engine = unchecked_engine_settings(settings, file);
    if (card_bytes.empty() || engine.fit.gpu_layers == 0) {
        engine.device = choose_devices(engine, file);
        return make_plan(file, engine);
    }
    if (std::ssize(card_bytes) > max_devices) fail("--card takes up to {} sizes", max_devices);
    std::map<std::string, std::unique_ptr<Device>> cards;
    std::vector<std::string> names;
    for (const uint64_t bytes : card_bytes) {
        auto card = open_planning_device(bytes, static_cast<int32_t>(cards.size()));
        names.emplace_back(card->info().name);
        cards[names.back()] = std::move(card);
    }
    const Lineup lineup(engine, names);
    std::vector<Device*> devices(lineup.devices.size());
    std::ranges::transform(lineup.devices, devices.begin(),
                           [&](const NamedDevice& own) { return cards[own.name].get(); });
    return make_plan(file, engine, lineup, devices);
}

Json describe(const Plan& plan) {
    Json devices = Json::array();
    for (const DevicePlan& own : plan.devices) {
        Json breakdown = Json::object();
        for (const MemoryUse& use : own.uses) breakdown[std::string(use.name)] = use.bytes;
        devices.push_back({{"name", own.device.name},
                           {"description", own.device.description},
                           {"total_bytes", own.device.total_bytes},
                           {"free_bytes", own.device.free_bytes},
                           {"budget_bytes", own.budget_bytes},
                           {"planned_bytes", own.bytes()},
                           {"breakdown", breakdown}});
    }
    const Capacity& capacity = plan.capacity;
    return {{"n_ctx", capacity.context},
            {"n_parallel", capacity.slots},
            {"n_ubatch", capacity.prompt_rows},
            {"type_k", type_info(capacity.key_type).name},
            {"type_v", type_info(capacity.value_type).name},
            {"drafter", name_of(plan.drafting.kind)},
            {"host_feed_forward_layers", plan.placement.feed_forward_layers},
            {"host_mixer_layers", plan.placement.mixer_layers},
            {"vision", plan.projector.has_value()},
            {"devices", devices},
            {"reasons", plan.reasons}};
}

}  // namespace quern
