#include "app/plan_report.h"

#include <nlohmann/json.hpp>

#include "app/open_model.h"
#include "base/fail.h"
#include "device/loader.h"

namespace quern {

Plan plan_for(const Settings& settings, std::span<const uint64_t> card_bytes) {
    const ModelFile file = open_model(settings);
    EngineSettings engine = unchecked_engine_settings(settings, file);
    if (card_bytes.empty()) {
        engine.device = choose_devices(engine, file);
        return make_plan(file, engine);
    }
    std::vector<std::unique_ptr<Device>> cards;
    std::vector<Device*> devices;
    for (const uint64_t bytes : card_bytes)
        devices.push_back(cards.emplace_back(open_planning_device(bytes, static_cast<int32_t>(cards.size()))).get());
    Lineup lineup;
    lineup.shares = engine.split.shares;
    lineup.by_tensor = engine.split.mode == SplitSettings::Mode::tensor && cards.size() > 1;
    if (std::ssize(cards) > max_devices || (!lineup.shares.empty() && lineup.shares.size() != cards.size()))
        fail("--card takes up to {} sizes, and -ts a share for each", max_devices);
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
