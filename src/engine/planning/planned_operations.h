#pragma once

#include <vector>

#include "engine/planning/plan.h"

namespace quern {

/// Every operation for which the plan makes room on its device number `index`: the model's, its drafter's and its
/// vision encoder's. Their addresses only show which operands are present.
std::vector<Operation> planned_operations(const ModelFile& file, const EngineSettings& settings, const Plan& plan,
                                          int32_t index, const Device& device);

}  // namespace quern
