#pragma once

#include <string>

#include "formats/model_file.h"

namespace quern {

/// A vision encoder: an mmproj GGUF file, or the part of a safetensors folder that is one, under the same names.
ModelFile open_projector(const std::string& path, bool maps = true);

/// The path of the one that belongs to the model, or nothing.
std::string find_projector(const ModelFile& model);

}  // namespace quern
