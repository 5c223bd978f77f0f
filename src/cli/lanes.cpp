// The commands that run a lane.

#include <fmt/core.h>

#include "app/values.h"
#include "base/fail.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"
#include "lab/history.h"
#include "lab/presets.h"
#include "lab/runs.h"
#include "lab/tune.h"

namespace quern::cli {
namespace {

using Text = std::string_view;

Flag lane_flag(std::string& name) {
    return {"--lane", "NAME",
            "short, long, extended, near-capacity, PROMPT+OUTPUT in tokens, or recent for the model's own recent "
            "requests. Default: short.",
            [&](Text v) { name = v; }};
}

std::string model_of(const FlagValues& flag_values) {
    std::string name = lab::Presets::name_for(flag_values);
    if (name.empty()) fail("no model was named: give -m PATH, -hf OWNER/NAME or --preset NAME");
    return name;
}

}  // namespace

int lane_command(Arguments arguments) {
    std::string name = "short";
    std::string url;
    int32_t repetitions = 3;
    bool as_json = false;
    ServeFlags flags;
    flags.parse(
        {"quern bench --lane NAME (-m PATH | --preset NAME | --url URL) [FLAGS]",
         "Times a cold turn of a coding agent on frozen text, and adds the run to 'quern history'.",
         {lane_flag(name),
          {"--url", "URL",
           "Time this OpenAI-compatible server instead. --alias is the model to ask for, and --api-key its key.",
           [&](Text v) { url = v; }},
          {"-r, --repetitions", "N", "Default: 3.", [&](Text v) { repetitions = parse_int(v, 1, 100); }},
          {"-o, --output", "text|json", "Default: text.",
           [&](Text v) { as_json = parse_choice(v, "text|json") == "json"; }}}},
        arguments);
    const FlagValues flag_values = flags.all();
    const std::vector<std::string>& keys = flags.settings.server.api_keys;
    const lab::Endpoint endpoint{url, keys.empty() ? "" : keys[0],
                                 flag_values.contains("alias") ? flag_values.at("alias") : "default"};
    const lab::Lane lane = lab::Lane::named(name, url.empty() ? model_of(flag_values) : endpoint.model);
    lab::History history;
    const Json run = history.run(history.add(url.empty() ? lab::run_lane(lane, flag_values, repetitions)
                                                         : lab::run_lane(lane, endpoint, repetitions)));
    fmt::print("{}", as_json ? dump(run, 2) + "\n" : lab::run_line(run));
    return 0;
}

int tune_command(Arguments arguments) {
    std::string name = "short";
    std::string saved;
    bool tries_q4_cache = false;
    ServeFlags flags;
    flags.parse(
        {"quern tune (-m PATH | -hf OWNER/NAME) [FLAGS]",
         "Searches devices, splits, batch sizes, KV types and speculation for the shortest turn, and saves a preset "
         "that\n"
         "'quern serve' then uses for this model. A flag that is given stays as it is. After an interruption it goes "
         "on.",
         {lane_flag(name),
          {"--save", "NAME", "The preset's name. Default: the model's.", [&](Text v) { saved = v; }},
          {"--try-q4-cache", "", "Try q4_0 KV too, which loses accuracy.", [&](Text) { tries_q4_cache = true; }}}},
        arguments, false);
    const std::string model = model_of(flags.all());
    lab::tune(lab::Lane::named(name, model), flags.all(), saved.empty() ? model : saved, tries_q4_cache);
    return 0;
}

}  // namespace quern::cli
