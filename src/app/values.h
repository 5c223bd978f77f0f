#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

#include "engine/settings.h"
#include "formats/tensor_type.h"

/// Values as people type them. A bad one is an Error that says what was expected; the caller adds whose value it was.
namespace quern {

int32_t parse_int(std::string_view text, int32_t lowest = 0, int32_t highest = std::numeric_limits<int32_t>::max());
int64_t parse_long(std::string_view text, int64_t lowest, int64_t highest);
float parse_float(std::string_view text, float lowest, float highest);

/// on, true, yes, enabled or 1, and their opposites, in any letter case.
bool parse_switch(std::string_view text);

/// Which of `choices`, written as "a|b|c", the text is, in any letter case. Returns it as `choices` spells it.
std::string_view parse_choice(std::string_view text, std::string_view choices);

TensorType parse_kv_type(std::string_view text);
KernelLevel parse_kernel_level(std::string_view text);
Products parse_products(std::string_view text);
/// Absent for auto.
std::optional<bool> parse_auto_switch(std::string_view text);
/// Sets what `--expert-cache` says.
void parse_expert_cache(std::string_view text, FitSettings& settings);
/// Sets the sources that a `--spec-type` list names.
void parse_speculation(std::string_view text, SpeculationSettings& settings);

SplitSettings::Mode parse_split_mode(std::string_view text);
/// These two take commas or slashes between their parts.
std::vector<double> parse_shares(std::string_view text);
std::string parse_devices(std::string_view text);
Transport parse_transport(std::string_view text);

/// The parts between separators, without the white space around them. Empty parts are dropped.
std::vector<std::string_view> split_list(std::string_view text, char separator = ',');

}  // namespace quern
