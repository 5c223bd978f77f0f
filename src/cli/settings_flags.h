#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "app/flag_values.h"
#include "cli/command.h"

namespace quern::cli {

/// Applies these groups' environment variables to `settings` now, and adds their flags, which will override them.
/// Those that belong to a model also go into `given`.
void add_settings(std::vector<Flag>& flags, Settings& settings, std::initializer_list<SettingGroup> groups,
                  FlagValues* given = nullptr);

/// The flags of `quern serve`, over a preset: the one that --preset names, or else the model's own.
class ServeFlags {
public:
    /// Parses them, beside the syntax's own. Returns the operands.
    std::vector<std::string> parse(Syntax syntax, Arguments arguments, bool finds_preset = true);

    /// Without the preset.
    Settings settings;
    FlagValues given;
    std::string preset;
    /// What the preset adds to `given`.
    FlagValues added;

    FlagValues all() const;
    Settings with_preset() const;
};

/// Adds, unlisted, the flags of llama-server that Quern ignores or refuses.
void add_foreign_flags(std::vector<Flag>& flags);

/// The reference page, in Markdown.
std::string settings_page();

}  // namespace quern::cli
