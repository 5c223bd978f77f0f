#include "cli/settings_flags.h"

#include "app/values.h"
#include "base/fail.h"
#include "base/system.h"

namespace quern::cli {
namespace {

void apply_variable(const std::string& variable, const std::function<void(std::string_view)>& set) {
    const auto value = variable.empty() ? std::nullopt : environment_variable(variable.c_str());
    if (!value) return;
    try {
        set(*value);
    } catch (const Error& error) {
        fail("{}: {}", variable, error.what());
    }
}

std::string help_of(const Setting& setting) {
    std::string help(setting.help);
    if (!setting.negations.empty()) help += fmt::format(" {} turns it off.", setting.negations);
    if (!setting.default_text.empty()) help += fmt::format(" Default: {}.", setting.default_text);
    return help;
}

/// Text for a cell of a Markdown table.
std::string cell(std::string_view text, bool as_code) {
    std::string escaped;
    for (const char letter : text) {
        if (letter == '|' || (letter == '*' && !as_code)) escaped += '\\';
        escaped += letter;
    }
    return as_code && !text.empty() ? fmt::format("`{}`", escaped) : escaped;
}

std::string table_of(SettingGroup group) {
    auto table =
        fmt::format("\n## {}\n\n| flag | variable | default | meaning |\n|---|---|---|---|\n", title_of(group));
    for (const auto& setting : settings_in(group)) {
        std::string usage(setting.spellings);
        if (!setting.value.empty()) usage.append(" ").append(setting.value);
        if (!setting.negations.empty()) usage.append(", ").append(setting.negations);
        table += fmt::format("| {} | {} | {} | {} |\n", cell(usage, true), cell(setting.variable, true),
                             setting.default_text, cell(setting.help, false));
    }
    return table;
}

std::string list_of(ForeignFlag::Treatment treatment, std::string_view introduction) {
    auto list = fmt::format("\n{}\n\n", introduction);
    for (const auto& flag : foreign_flags()) {
        if (flag.treatment != treatment) continue;
        list += fmt::format("- `{}`{}\n", flag.spellings,
                            flag.neutral.empty() ? "" : fmt::format(", unless {}", flag.neutral));
    }
    return list;
}

}  // namespace

void add_settings(std::vector<Flag>& flags, Settings& settings, std::initializer_list<SettingGroup> groups) {
    constexpr std::string_view prefix = "LLAMA_ARG_";
    for (const auto group : groups) {
        for (const auto& setting : settings_in(group)) {
            const auto set = [&settings, &setting](std::string_view value) { setting.set(settings, value); };
            apply_variable(std::string(setting.variable), set);
            flags.push_back({setting.spellings, setting.value, help_of(setting), set, title_of(group)});
            if (setting.negations.empty()) continue;
            const auto turn_off = [set](std::string_view) { set("off"); };
            if (setting.variable.starts_with(prefix)) {
                apply_variable(fmt::format("{}NO_{}", prefix, setting.variable.substr(prefix.size())), turn_off);
            }
            flags.push_back({setting.negations, "", "", turn_off});
        }
    }
}

void add_foreign_flags(std::vector<Flag>& flags) {
    for (const auto& flag : foreign_flags()) {
        apply_variable(std::string(flag.variable), [&](std::string_view value) { flag.apply(flag.variable, value); });
        for (const auto name : split_list(flag.spellings)) {
            flags.push_back({name, flag.value, "", [&flag, name](std::string_view value) { flag.apply(name, value); }});
        }
    }
}

std::string settings_page() {
    std::string page = R"(# Settings

`quern serve` takes every flag below, and `quern run` all but those of the prompt cache and the server. The spellings
and variables are llama-server's. A request overrides a flag, a flag its variable, and a variable the default. A switch's
variable takes `on` or `off`. `quern serve --help-markdown > docs/settings.md` writes this page.
)";
    using enum SettingGroup;
    for (const auto group : {model, compute, speculation, sampling, chat, cache, server, logging})
        page += table_of(group);
    using enum ForeignFlag::Treatment;
    page += "\n## Other flags of llama-server\n";
    page += list_of(satisfied, "Accepted, because they ask for what Quern does anyway:");
    page += list_of(ignored, "Ignored with a warning, because they cannot change an answer:");
    page += list_of(refused, "Refused, because leaving them out would change the results:");
    return page;
}

}  // namespace quern::cli
