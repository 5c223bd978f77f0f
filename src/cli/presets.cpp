// The commands that keep and load presets.

#include "lab/presets.h"

#include <fmt/core.h>

#include "app/values.h"
#include "base/fail.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"
#include "lab/client.h"

namespace quern::cli {

int presets_command(Arguments arguments) {
    ServeFlags flags;
    const std::string description =
        "Keeps named settings of 'quern serve' in " + lab::Presets::path() + ", which you may edit.";
    const std::vector<std::string> words =
        flags.parse({"quern presets [list | save NAME FLAGS | delete NAME]", description, {}, 2}, arguments, false);
    const std::string_view action = words.empty() ? "list" : parse_choice(words[0], "list|save|delete");
    if (action != "list" && words.size() != 2) fail("'{}' needs a name", action);
    if (action == "save") lab::Presets::save(words[1], flags.all());
    if (action == "delete") lab::Presets::remove(words[1]);
    if (action != "list") return 0;
    const lab::Presets presets = lab::Presets::read();
    for (const auto& [name, flag_values] : presets.all()) fmt::print("{}: {}\n", name, command_line(flag_values));
    return 0;
}

int load_command(Arguments arguments) {
    lab::Endpoint server{"http://127.0.0.1:8080"};
    const std::vector<std::string> words = parse_arguments(
        {"quern load (PRESET | none) [FLAGS]",
         "Has a running server load a preset, or unload its model.",
         {{"--url", "URL", "Default: http://127.0.0.1:8080.", [&](std::string_view v) { server.url = v; }},
          {"--api-key", "KEY", "The server's key.", [&](std::string_view v) { server.key = v; }}},
         1},
        arguments);
    if (words.empty()) fail("name a preset, or none");
    server.post(words[0] == "none" ? "/api/unload" : "/api/load", {{"preset", words[0]}});
    return 0;
}

}  // namespace quern::cli
