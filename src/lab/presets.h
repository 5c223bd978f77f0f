#pragma once

#include <map>
#include <string>

#include "app/choices.h"

namespace quern::lab {

/// A text file that people may edit: docs/console.md gives its form. Changes keep the rest of the text as it is.
class Presets {
public:
    static std::string path();
    /// None if there is no file. A mistake is an Error that names its line and key.
    static Presets read();
    explicit Presets(std::string text);

    const std::map<std::string, Choices>& all() const { return all_; }
    const Choices& get(const std::string& name) const;

    // Each reads the file anew, and leaves one with a mistake alone.
    static void save(const std::string& name, const Choices& choices);
    static void remove(const std::string& name);

    /// The name under which `quern tune` saves a model's, and `quern serve` looks for it.
    static std::string name_for(const Choices& model);

private:
    void read_line(std::string_view line, size_t begin, std::string& section);
    static void replace(const std::string& name, const std::string& lines);

    std::string text_;
    std::map<std::string, Choices> all_;
    /// From each one's heading to the end of its last setting.
    std::map<std::string, std::pair<size_t, size_t>> places_;
};

}  // namespace quern::lab
