#include <fmt/core.h>

#include "base/system.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"
#include "server/server.h"

namespace quern::cli {

int serve_command(Arguments arguments) {
    bool prints_page = false;
    ServeFlags flags;
    flags.parse({"quern serve [-m PATH | -hf OWNER/NAME] [FLAGS]",
                 "Serves OpenAI's Chat Completions and Responses, Anthropic's Messages, llama-server's own routes and "
                 "the console.\n"
                 "It takes llama-server's flags and LLAMA_ARG_* variables. Without a model, the console loads one.",
                 {{"--help-markdown", "", "", [&](std::string_view) { prints_page = true; }}}},
                arguments);
    if (prints_page) {
        fmt::print("{}", settings_page());
        return 0;
    }
    if (flags.settings.engine.cache.disk_folder.empty())
        flags.settings.engine.cache.disk_folder = user_cache_folder() + "/quern/prompts";
    server::serve(flags.settings, flags.given, {flags.with_preset(), flags.all(), flags.preset});
    return 0;
}

}  // namespace quern::cli
