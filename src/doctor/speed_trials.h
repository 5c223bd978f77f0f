#pragma once

#include <optional>

#include "doctor/patience.h"
#include "doctor/trials.h"
#include "doctor/verdict.h"

/// A driver may offer matrix instructions that it only emulates, and a vendor's own back end may lose to Vulkan on the
/// same card. Only timing shows either.
namespace quern::doctor {

/// A rival must be this many times as fast to replace the usual choice, which keeps noise from deciding.
inline constexpr double least_speedup = 1.1;

/// What time_kernels runs: each family as it was chosen, and then each that is not plain already with its plain
/// kernels.
std::vector<Trial> speed_trials(const DeviceInfo& device, const Verdict& verdict);

/// Gives each family of a usable device its rate, and the plain kernels where those are faster and right.
void time_kernels(const DeviceInfo& device, Verdict& verdict, const Patience& patience);

/// How many times as fast `rival` would serve an agent; none unless both were timed.
std::optional<double> speedup(const Verdict& rival, const Verdict& usual);

}  // namespace quern::doctor
