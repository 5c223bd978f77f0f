#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "app/open_model.h"
#include "app/values.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"
#include "device/loader.h"
#include "engine/plan.h"

namespace quern::cli {
namespace {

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
            {"devices", devices},
            {"reasons", plan.reasons}};
}

void print_table(const Plan& plan) {
    const Capacity& capacity = plan.capacity;
    fmt::print("-c {} -np {} -ub {} -ctk {} -ctv {}, with the drafter {}\n", capacity.context, capacity.slots,
               capacity.prompt_rows, type_info(capacity.key_type).name, type_info(capacity.value_type).name,
               name_of(plan.drafting.kind));
    for (const std::string& reason : plan.reasons) fmt::print("  {}\n", reason);
    for (const DevicePlan& own : plan.devices) {
        fmt::print("\n{} ({})\n", own.device.name, own.device.description);
        for (const MemoryUse& use : own.uses) fmt::print("  {:<14}{:>12}\n", use.name, format_bytes(use.bytes));
        fmt::print("  {:<14}{:>12} of {}\n", "planned", format_bytes(own.bytes()), format_bytes(own.budget_bytes));
    }
}

}  // namespace

int fit_command(Arguments arguments) {
    using Text = std::string_view;
    Settings settings;
    bool as_json = false;
    uint64_t card_bytes = 0;
    Syntax syntax{"quern fit (-m PATH | -hf OWNER/NAME) [FLAGS]",
                  "Prints the plan that 'quern serve' would follow with these flags, from the file's header alone.",
                  {{"--card", "MIB", "Plan for a GPU of this size instead, which the machine need not have.",
                    [&](Text v) { card_bytes = parse_int(v, 1) * mebibyte; }},
                   {"-o, --output", "text|json", "Default: text.",
                    [&](Text v) { as_json = parse_choice(v, "text|json") == "json"; }}}};
    using enum SettingGroup;
    add_settings(syntax.flags, settings, {model, server, compute, speculation, sampling, chat, cache, logging});
    add_foreign_flags(syntax.flags);
    parse_arguments(syntax, arguments);
    const ModelFile file = open_model(settings);
    const EngineSettings engine = unchecked_engine_settings(settings);
    const Plan plan = make_plan(
        file, engine,
        card_bytes > 0 ? *open_planning_device(card_bytes) : *open_device(engine.device, engine.device_options));
    if (as_json) {
        fmt::print("{}\n", describe(plan).dump(2, ' ', false, Json::error_handler_t::replace));
    } else {
        print_table(plan);
    }
    return 0;
}

}  // namespace quern::cli
