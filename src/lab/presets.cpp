#include "lab/presets.h"

#include <filesystem>
#include <mutex>
#include <nlohmann/json.hpp>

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

std::string value_of(std::string_view text) {
    if (text.starts_with('"')) {
        const Json quoted = parse_json(text.substr(0, text.rfind('"') + 1), "the quoted value");
        return quoted.get<std::string>();
    }
    for (size_t i = 1; i < text.size(); ++i) {
        if ((text[i] == '#' || text[i] == ';') && (text[i - 1] == ' ' || text[i - 1] == '\t'))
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
    return Presets(is_file(path()) ? read_text_file(path()) : std::string(heading));
}

Presets::Presets(std::string text) : text_(std::move(text)) {
    if (text_.size() > largest_file) fail("{} is larger than {}", path(), format_bytes(largest_file));
    if (!text_.ends_with('\n')) text_ += '\n';
    std::string section;
    for (size_t begin = 0, number = 1; begin < text_.size(); begin = text_.find('\n', begin) + 1, ++number) {
        try {
            read_line(std::string_view(text_).substr(begin, text_.find('\n', begin) + 1 - begin), begin, section);
        } catch (const Error& error) {
            fail("{}, line {}: {}", path(), number, error.what());
        }
    }
}

void Presets::read_line(std::string_view whole, size_t begin, std::string& section) {
    const std::string_view line = trim_white_space(whole);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) return;
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
        section = trim_white_space(line.substr(1, line.find(']') - 1));
        if (section.empty() || !all_.emplace(section, Choices{}).second)
            fail("the name '{}' is empty or was used before", printable(section));
        places_[section] = {begin, begin + whole.size()};
        return;
    }
    const size_t equals = line.find('=');
    if (equals == std::string_view::npos) fail("expected [name] or key = value, not '{}'", printable(line));
    const std::string key(trim_white_space(line.substr(0, equals)));
    const std::string value = value_of(trim_white_space(line.substr(equals + 1)));
    if (section.empty()) {
        if (ascii_upper(key) != "VERSION") fail("'{}' comes before the first [name]", printable(key));
        if (value != "1") fail("this Quern reads version 1, not {}", printable(value));
        return;
    }
    const Setting& setting = find_model_setting(key);
    Settings unused;
    // A file may be missing today without making the other presets wrong.
    if (setting.value != "PATH") apply_choices({{key, value}}, unused);
    if (!all_[section].emplace(key_of(setting), value).second) fail("'{}' is set twice", key);
    places_[section].second = begin + whole.size();
}

const Choices& Presets::get(const std::string& name) const {
    if (!all_.contains(name)) fail("there is no preset '{}' in {}", printable(name), path());
    return all_.at(name);
}

void Presets::replace(const std::string& name, const std::string& lines) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    Presets now = read();
    if (lines.empty()) now.get(name);
    if (const auto place = now.places_.find(name); place != now.places_.end()) {
        now.text_.replace(place->second.first, place->second.second - place->second.first, lines);
    } else {
        now.text_ += "\n" + lines;
    }
    const Presets checked(now.text_);
    std::filesystem::create_directories(std::filesystem::path(path()).parent_path());
    AtomicFile file(path());
    file.write(checked.text_);
    file.commit();
}

void Presets::save(const std::string& name, const Choices& choices) {
    if (name.empty() || name.size() > 200 || trim_white_space(name) != name ||
        name.find_first_of("[]\r\n") != std::string::npos || name == "none")
        fail("a preset's name has 1 to 200 characters, no brackets or spaces around it, and is not 'none'");
    Settings unused;
    apply_choices(choices, unused);
    std::string lines = fmt::format("[{}]\n", name);
    for (const auto& [key, value] : choices)
        lines += fmt::format("{} = {}\n", key_of(find_model_setting(key)), written(value));
    replace(name, lines);
}

void Presets::remove(const std::string& name) {
    replace(name, "");
}

std::string Presets::name_for(const Choices& model) {
    if (!model.contains("model")) return model.contains("hf-repo") ? model.at("hf-repo") : "";
    std::filesystem::path file = std::filesystem::absolute(model.at("model")).lexically_normal();
    if (!file.has_filename()) file = file.parent_path();
    std::string name = (ascii_upper(file.extension().string()) == ".GGUF" ? file.stem() : file.filename()).string();
    std::erase_if(name, [](char letter) { return letter == '[' || letter == ']'; });
    return name;
}

}  // namespace quern::lab
