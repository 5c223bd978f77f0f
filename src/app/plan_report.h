#pragma once

#include <span>

#include "app/settings.h"
#include "base/json.h"
#include "engine/planning/plan.h"

namespace quern {

/// What loading would do: on this machine, or else on cards of these sizes.
Plan plan_for(Settings settings, std::span<const uint64_t> card_bytes = {});

Json describe(const Plan& plan);

}  // namespace quern
