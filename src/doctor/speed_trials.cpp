#include "doctor/speed_trials.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"

namespace quern::doctor {
namespace {

constexpr KernelChoice plain{KernelLevel::plain, 0};

/// A device that wants shorter prompts than any card is a software model. CUDA's own kernels share a layout of weights,
/// so one family cannot be made plain alone.
bool is_worth_timing(const DeviceInfo& device) {
    return device.kind == DeviceKind::gpu && device.preferred_prompt_rows >= 256 && !device.has_own_kernels;
}

/// The geometric mean over the family's workloads, or 0 if one failed.
double rate_of(const Outcome& outcome) {
    if (!outcome.failure.empty()) return 0;
    double logarithms = 0;
    for (const Measurement& measured : outcome.measurements) logarithms += std::log(measured.flops / measured.seconds);
    return std::exp(logarithms / static_cast<double>(outcome.measurements.size()));
}

}  // namespace

std::vector<Trial> speed_trials(const DeviceInfo& device, const Verdict& verdict) {
    if (!is_worth_timing(device)) return {};
    std::vector<Trial> trials;
    for (size_t i = 0; i < kernel_families; ++i)
        trials.push_back({Trial::Kind::time, static_cast<KernelFamily>(i), verdict.applied_to({})});
    for (size_t i = 0; i < kernel_families; ++i) {
        if (verdict.families[i].choice.level == KernelLevel::plain) continue;
        trials.push_back({Trial::Kind::time, static_cast<KernelFamily>(i), verdict.applied_to({})});
        trials.back().options.kernels[i] = plain;
    }
    return trials;
}

void time_kernels(const DeviceInfo& device, Verdict& verdict, const Patience& patience) {
    if (!is_worth_timing(device) || std::ranges::any_of(verdict.families, &FamilyVerdict::unusable)) return;
    const std::vector<Trial> trials = speed_trials(device, verdict);
    const std::vector<Outcome> outcomes = run_trials(device.name, trials, patience);
    for (size_t i = 0; i < kernel_families; ++i) {
        verdict.families[i].rate = rate_of(outcomes[i]);
        if (outcomes[i].failure.empty()) continue;
        log::warning("{} could not be timed, so a faster choice may be missed: {}. 'quern doctor' tries again",
                     device.name, outcomes[i].failure);
    }
    for (size_t i = kernel_families; i < trials.size(); ++i) {
        FamilyVerdict& family = verdict.families[static_cast<size_t>(trials[i].family)];
        const double plain_rate = rate_of(outcomes[i]);
        if (family.rate == 0 || plain_rate < least_speedup * family.rate) continue;
        const Trial check{Trial::Kind::check, trials[i].family, trials[i].options};
        if (!run_trials(device.name, {check}, patience)[0].failure.empty()) continue;
        log::info("on {}, the plain kernel for {} is {:.1f} times as fast as the usual one", device.name,
                  name_of(check.family), plain_rate / family.rate);
        family.choice = plain;
        family.rate = plain_rate;
    }
}

std::optional<double> speedup(const Verdict& rival, const Verdict& usual) {
    // A guess at each family's share of a turn: the GEMV, the GEMM, attention and DeltaNet.
    constexpr std::array<double, kernel_families> shares{0.5, 0.25, 0.2, 0.05};
    double time = 0;
    for (size_t i = 0; i < kernel_families; ++i) {
        if (rival.families[i].rate <= 0 || usual.families[i].rate <= 0) return std::nullopt;
        time += shares[i] * usual.families[i].rate / rival.families[i].rate;
    }
    return 1 / time;
}

}  // namespace quern::doctor
