#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/settings.h"
#include "formats/model_file.h"

/// llama.cpp's `-ot PATTERN=BUFFER`, which people use to keep feed-forward weights on the host.
namespace quern {

/// Checks the rules between the commas, and appends them.
void add_tensor_overrides(std::string_view text, std::vector<std::string>& rules);

/// Quern keeps whole layers' experts or feed-forward matrices on the host, from the first layer on. This asks for as
/// many layers as hold the weights that the rules send there, and warns of whatever else they ask.
void apply_tensor_overrides(const std::vector<std::string>& rules, const ModelFile& file, EngineSettings& engine);

}  // namespace quern
