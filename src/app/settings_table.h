#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "app/settings.h"

/// The one description of every setting, from which the flags, variables, help and reference page are made.
namespace quern {

enum class SettingGroup : uint8_t { model, compute, speculation, sampling, chat, cache, server, logging };

std::string_view title_of(SettingGroup group);

struct Setting {
    std::string_view spellings;  ///< "-c, --ctx-size"
    /// The value's name, or its choices as "a|b", in brackets if it may be left out. Empty for a switch, which is set
    /// to "on" or "off".
    std::string_view value;
    std::string_view variable;      ///< in the environment: none, or several between commas
    std::string_view default_text;  ///< for people; the value itself is in Settings
    std::string_view help;
    /// Throws an Error that says what was expected.
    void (*set)(Settings& settings, std::string_view value);
    std::string_view negations = {};  ///< a switch's spellings for "off"
};

std::span<const Setting> settings_in(SettingGroup group);

/// A flag of llama-server that has no counterpart here.
struct ForeignFlag {
    enum class Treatment : uint8_t {
        satisfied,  ///< it asks for what Quern does anyway
        ignored,    ///< it cannot change a result, so it costs a warning
        refused,    ///< it would change results, unless its value is among `neutral`
    };

    Treatment treatment;
    std::string_view spellings;
    std::string_view value = {};  ///< as in Setting
    std::string_view variable = {};
    std::string_view neutral = {};  ///< as "a|b"

    /// `name` is the spelling or variable by which it was given.
    void apply(std::string_view name, std::string_view given) const;
};

std::span<const ForeignFlag> foreign_flags();

}  // namespace quern
