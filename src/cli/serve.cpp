#include <fmt/core.h>

#include <filesystem>

#include "app/open_model.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"
#include "server/server.h"

namespace quern::cli {

int serve_command(Arguments arguments) {
    Settings settings;
    bool prints_page = false;
    Syntax syntax{
        "quern serve (-m PATH | -hf OWNER/NAME) [FLAGS]",
        "Serves OpenAI's Chat Completions and Responses, Anthropic's Messages and llama-server's own routes.\n"
        "It takes llama-server's flags and LLAMA_ARG_* variables.",
        {{"--help-markdown", "", "", [&](std::string_view) { prints_page = true; }}}};
    using enum SettingGroup;
    add_settings(syntax.flags, settings, {model, server, compute, speculation, sampling, chat, cache, logging});
    add_foreign_flags(syntax.flags);
    parse_arguments(syntax, arguments);
    if (prints_page) {
        fmt::print("{}", settings_page());
        return 0;
    }
    if (settings.engine.cache.disk_folder.empty())
        settings.engine.cache.disk_folder = user_cache_folder() + "/quern/prompts";

    const ModelFile file = open_model(settings);
    if (settings.model.alias.empty()) settings.model.alias = settings.model.hub_name;
    if (settings.model.alias.empty())
        settings.model.alias = std::filesystem::absolute(file.path()).lexically_normal().filename().string();
    quern::server::serve(settings, file);
    return 0;
}

}  // namespace quern::cli
