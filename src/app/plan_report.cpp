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
    const DeviceSet device_set(engine, names);
    std::vector<Device*> devices(device_set.devices.size());
    std::ranges::transform(device_set.devices, devices.begin(),
                           [&](const NamedDevice& named) { return cards[named.name].get(); });
    return make_plan(file, engine, device_set, devices);
}

Json describe(const Plan& plan) {
    Json devices = Json::array();
    for (const DevicePlan& planned : plan.devices) {
        Json breakdown = Json::object();
        for (const MemoryUse& use : planned.uses) breakdown[std::string(use.name)] = use.bytes;
        devices.push_back({{"name", planned.device.name},
                           {"description", planned.device.description},
                           {"total_bytes", planned.device.total_bytes},
                           {"free_bytes", planned.device.free_bytes},
                           {"budget_bytes", planned.budget_bytes},
                           {"planned_bytes", planned.bytes()},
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
