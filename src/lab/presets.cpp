#include "lab/presets.h"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/json.h"
#include "base/system.h"
#include "base/units.h"
#include "formats/printable.h"

namespace quern::lab {
namespace {

constexpr size_t largest_file = mebibyte;
constexpr std::string_view heading =
    "# Quern's presets. A key is a flag of 'quern serve' without its dashes.\nversion = 1\n";

std::string value_of(const std::string& key, std::string_view text) {
    if (text.starts_with('"')) {
        size_t end = 1;
        while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
        return parse_json(text.substr(0, end + 1), fmt::format("the value of '{}'", printable(key))).get<std::string>();
    }
    for (size_t i = 0; i < text.size(); ++i) {
        if ((text[i] == '#' || text[i] == ';') && (i == 0 || text[i - 1] == ' ' || text[i - 1] == '\t'))
            return std::string(trim_white_space(text.substr(0, i)));
    }
    return std::string(text);
}

std::string written(const std::string& value) {
    const bool plain = value.find_first_of("\"#;\r\n") == std::string::npos && trim_white_space(value) == value;
    return plain ? value : Json(value).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::string Presets::path() {
    return user_config_folder() + "/quern/presets.ini";
}

Presets Presets::read() {
    std::string text = is_file(path()) ? read_text_file(path()) : std::string(heading);
    std::ranges::replace(text, '\r', '\n');
    return Presets(text);
}

Presets::Presets(const std::string& text) {
    if (text.size() > largest_file) fail("{} is larger than {}", path(), format_bytes(largest_file));
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) {
        try {
            read_line(lines_.emplace_back(Line{line, lines_.empty() ? "" : lines_.back().section}));
        } catch (const Error& error) {
            fail("{}, line {}: {}", path(), lines_.size(), error.what());
        }
    }
}

void Presets::read_line(Line& whole) {
    const std::string_view line = trim_white_space(whole.text);
    std::string& section = whole.section;
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) return;
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
        section = trim_white_space(line.substr(1, line.find(']') - 1));
        if (section.empty() || !all_.emplace(section, FlagValues{}).second)
            fail("the name '{}' is empty or was used before", printable(section));
        return;
    }
    const size_t equals = line.find('=');
    if (equals == std::string_view::npos) fail("expected [name] or key = value, not '{}'", printable(line));
    const std::string key(trim_white_space(line.substr(0, equals)));
    const std::string value = value_of(key, trim_white_space(line.substr(equals + 1)));
    if (section.empty()) {
        if (ascii_upper(key) != "VERSION") fail("'{}' comes before the first [name]", printable(key));
        if (value != "1") fail("this Quern reads version 1, not {}", printable(value));
        return;
    }
    const Setting& setting = find_model_setting(key);
    Settings unused;
    // A file may be missing today without making the other presets wrong.
    if (setting.value != "PATH") apply_flag_values({{key, value}}, unused);
    whole.key = key_of(setting);
    if (all_[section].contains(whole.key) && !may_repeat(whole.key)) fail("'{}' is set twice", key);
    add_flag_value(all_[section], whole.key, value);
}

const FlagValues& Presets::get(const std::string& name) const {
    if (!all_.contains(name)) fail("there is no preset '{}' in {}", printable(name), path());
    return all_.at(name);
}

void Presets::replace(const std::string& name, const FlagValues* flag_values) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    Presets now = read();
    if (flag_values == nullptr) now.get(name);
    if (!now.all_.contains(name)) now.lines_.insert(now.lines_.end(), {{}, {fmt::format("[{}]", name), name}});
    const auto is_unchanged = [&](const std::string& key) {
        return flag_values->contains(key) && now.all_[name].contains(key) &&
               flag_values->at(key) == now.all_[name][key];
    };
    const std::string_view end = is_file(path()) && read_file(path()).find("\r\n") != std::string::npos ? "\r\n" : "\n";
    std::string text;
    for (const Line& line : now.lines_) {
        const bool opens = trim_white_space(line.text).starts_with('[');
        const bool in_preset = line.section == name && (opens || !line.key.empty());
        if (!in_preset || (flag_values != nullptr && (opens || is_unchanged(line.key))))
            text.append(line.text).append(end);
        if (!in_preset || !opens || flag_values == nullptr) continue;
        for (const auto& [key, value] : *flag_values) {
            if (is_unchanged(key)) continue;
            for (const std::string& one : values_of(key, value))
                text += fmt::format("{} = {}{}", key, written(one), end);
        }
    }
    const Presets checked(text);
    std::filesystem::create_directories(std::filesystem::path(path()).parent_path());
    // It may be a link into a folder of dotfiles.
    AtomicFile file(std::filesystem::weakly_canonical(path()).string());
    file.write(text);
    file.commit();
}

void Presets::save(const std::string& name, const FlagValues& flag_values) {
    if (name.empty() || name.size() > 200 || trim_white_space(name) != name ||
        name.find_first_of("[]\r\n") != std::string::npos || name == "none")
        fail("a preset's name has 1 to 200 characters, no brackets or spaces around it, and is not 'none'");
    Settings unused;
    apply_flag_values(flag_values, unused);
    replace(name, &flag_values);
}

void Presets::remove(const std::string& name) {
    replace(name, nullptr);
}

std::string Presets::name_for(const FlagValues& model) {
    if (!model.contains("model")) return model.contains("hf-repo") ? model.at("hf-repo") : "";
    std::filesystem::path file = std::filesystem::absolute(model.at("model")).lexically_normal();
    if (!file.has_filename()) file = file.parent_path();
    std::string name = (ascii_upper(file.extension().string()) == ".GGUF" ? file.stem() : file.filename()).string();
    std::erase_if(name, [](char letter) { return letter == '[' || letter == ']'; });
    return name;
}

}  // namespace quern::lab
