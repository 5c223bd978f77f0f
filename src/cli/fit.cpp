#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "app/plan_report.h"
#include "app/values.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"

namespace quern::cli {
namespace {

void print_table(const Plan& plan) {
    const Capacity& capacity = plan.capacity;
    fmt::print("-c {} -np {} -ub {} -ctk {} -ctv {}, with the drafter {}\n", capacity.context, capacity.slots,
               capacity.prompt_rows, type_info(capacity.key_type).name, type_info(capacity.value_type).name,
               name_of(plan.drafting.kind));
    for (const std::string& reason : plan.reasons) fmt::print("  {}\n", reason);
    for (const DevicePlan& planned : plan.devices) {
        fmt::print("\n{} ({})\n", planned.device.name, planned.device.description);
        for (const MemoryUse& use : planned.uses) fmt::print("  {:<14}{:>12}\n", use.name, format_bytes(use.bytes));
        fmt::print("  {:<14}{:>12} of {}\n", "planned", format_bytes(planned.bytes()),
                   format_bytes(planned.budget_bytes));
    }
}

}  // namespace

int fit_command(Arguments arguments) {
    bool as_json = false;
    std::vector<uint64_t> card_bytes;
    Syntax syntax{"quern fit (-m PATH | -hf OWNER/NAME) [FLAGS]",
                  "Prints the plan that 'quern serve' would follow with these flags, from the file's header alone.",
                  {{"--card", "MIB,...", "Plan for GPUs of these sizes instead, which the machine need not have.",
                    [&](std::string_view v) {
                        for (const std::string_view size : split_list(v))
                            card_bytes.push_back(parse_int(size, 1) * mebibyte);
                    }},
                   {"-o, --output", "text|json", "Default: text.",
                    [&](std::string_view v) { as_json = parse_choice(v, "text|json") == "json"; }}}};
    ServeFlags flags;
    flags.parse(syntax, arguments);
    const Plan plan = plan_for(flags.with_preset(), card_bytes);
    if (as_json) {
        fmt::print("{}\n", dump(describe(plan), 2));
    } else {
        print_table(plan);
    }
    return 0;
}

}  // namespace quern::cli
