#pragma once

#include <vector>

#include "app/settings.h"
#include "formats/gguf_names.h"
#include "formats/model_file.h"

/// Finds the drafter that a model will run with. Drafts change no token, so a drafter's fault never stops a model.
namespace quern {

/// The kinds that -hf should fetch with the model, the most wanted first.
std::vector<GgufRole> drafters_to_download(const Settings& settings);

/// `asked` with the first drafter that binds to the model: the one that a flag names, the model's own MTP layer, or a
/// side file. Each that fails costs a warning.
SpeculationSettings usable_speculation(const SpeculationSettings& asked, const ModelSettings& model,
                                       const ModelFile& file);

}  // namespace quern
