#pragma once

#include "app/settings.h"
#include "formats/model_file.h"

namespace quern {

/// Opens the language model that -m or -hf names, downloading it if need be.
ModelFile open_model(const Settings& settings);
/// The same, even if Quern does not run its architecture.
ModelFile open_any_model(const Settings& settings);

/// The engine's settings for that model, with -ngl applied, and with the kernels that the device has been found fit
/// for.
EngineSettings engine_settings(const Settings& settings, const ModelFile& file);

/// The same without looking at any device, for planning.
EngineSettings unchecked_engine_settings(const Settings& settings, const ModelFile& file);

}  // namespace quern
