#pragma once

#include <map>
#include <string>
#include <vector>

#include "app/flag_values.h"

namespace quern::lab {

/// A text file that people may edit: docs/console.md gives its form. Changes keep the rest of the text as it is.
class Presets {
public:
    static std::string path();
    /// None if there is no file. A mistake is an Error that names its line and key.
    static Presets read();
    explicit Presets(const std::string& text);

    const std::map<std::string, FlagValues>& all() const { return all_; }
    const FlagValues& get(const std::string& name) const;

    // Each reads the file anew, and leaves one with a mistake alone.
    static void save(const std::string& name, const FlagValues& flag_values);
    static void remove(const std::string& name);

    /// The name under which `quern tune` saves a model's, and `quern serve` looks for it.
    static std::string name_for(const FlagValues& model);

private:
    struct Line {
        std::string text;
        std::string section;
        std::string key;  ///< empty for a heading, a comment or a blank line
    };

    void read_line(Line& line);
    /// Without values, the preset goes.
    static void replace(const std::string& name, const FlagValues* flag_values);

    std::vector<Line> lines_;
    std::map<std::string, FlagValues> all_;
};

}  // namespace quern::lab
