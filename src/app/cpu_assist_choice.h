#pragma once

#include <functional>

#include "engine/settings.h"

namespace quern {

class ModelFile;

/// Settles `--cpu-assist`: gives `engine` the costs of an expert for each GPU that leaves some on the host. They are
/// timed once and remembered, so that a later load with the same plan divides a prompt alike.
///
/// The CPU cannot read a cache's experts in CUDA's own layout. Such a GPU takes the shared GEMV instead, if that
/// should pay and passes its check.
void choose_cpu_assist(EngineSettings& engine, const ModelFile& file,
                       const std::function<bool(const EngineSettings&)>& passes_check);

}  // namespace quern
