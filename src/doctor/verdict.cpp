#include "doctor/verdict.h"

#include "base/fail.h"
#include "base/log.h"
#include "doctor/speed_trials.h"
#include "doctor/trials.h"
#include "doctor/verdict_file.h"

namespace quern::doctor {
namespace {

void keep(VerdictFile& file, const Verdict& verdict) {
    for (size_t i = 0; i < kernel_families; ++i) {
        const FamilyVerdict& family_verdict = verdict.families[i];
        file.contents[name_of(static_cast<KernelFamily>(i))] = {{"level", family_verdict.choice.level},
                                                                {"tile_shape", family_verdict.choice.tile_shape},
                                                                {"fault", family_verdict.fault},
                                                                {"unusable", family_verdict.unusable},
                                                                {"rate", family_verdict.rate}};
    }
}

}  // namespace

DeviceOptions Verdict::applied_to(DeviceOptions options) const {
    for (size_t i = 0; i < kernel_families; ++i) {
        if (families[i].choice.level >= options.kernels[i].level) options.kernels[i] = families[i].choice;
    }
    return options;
}

Verdict judge(const DeviceInfo& device, const Patience& patience, Role role) {
    VerdictFile file(device);
    if (role == Role::rival && !file.exists()) file.contents["used"] = false;
    file.forget_verdicts();
    if (role == Role::rival) file.contents["tried_as_rival"] = true;
    bool may_pass_later = false;
    Verdict verdict;
    for (FamilyVerdict& family : verdict.families) family.unusable = true;
    for (const KernelLevel level : {KernelLevel::best, KernelLevel::portable, KernelLevel::plain}) {
        if (level == KernelLevel::portable && !device.has_own_kernels) continue;
        std::vector<Trial> trials;
        for (size_t i = 0; i < kernel_families; ++i) {
            for (int32_t shape = 0; verdict.families[i].unusable && shape < device.tile_shapes[i]; ++shape) {
                const auto kind = device.tile_shapes[i] > 1 ? Trial::Kind::check_and_time : Trial::Kind::check;
                trials.push_back({kind, static_cast<KernelFamily>(i), verdict.applied_to({})});
                trials.back().options.kernels[i] = {level, shape};
            }
        }
        // If all goes well, these are the last trials before the timing.
        const std::vector<Trial> timed_later =
            level == KernelLevel::best ? speed_trials(device, verdict) : std::vector<Trial>{};
        const std::vector<Outcome> outcomes = run_trials_together(device, trials, patience, timed_later);
        std::array<double, kernel_families> fastest{};
        std::array<Outcome, kernel_families> failures;
        for (size_t i = 0; i < trials.size(); ++i) {
            const auto index = static_cast<size_t>(trials[i].family);
            FamilyVerdict& family = verdict.families[index];
            const double seconds = outcomes[i].measurements.empty() ? 0 : outcomes[i].measurements[0].seconds;
            log::debug("{} {}, shape {}: {:.3f} ms {}", name_of(level), name_of(trials[i].family),
                       trials[i].options.kernels[index].tile_shape, 1e3 * seconds, outcomes[i].failure);
            if (!outcomes[i].failure.empty()) {
                failures[index] = outcomes[i];
            } else if (std::exchange(family.unusable, false) || seconds < 0.98 * fastest[index]) {
                // A later shape must win by more than the noise.
                family.choice = trials[i].options.kernels[index];
                fastest[index] = seconds;
            }
        }
        for (size_t i = 0; i < kernel_families; ++i) {
            if (!verdict.families[i].unusable) continue;
            verdict.families[i].fault = failures[i].failure;
            if (!failures[i].may_pass_later) file.note_faulty(static_cast<KernelFamily>(i), level);
            may_pass_later = may_pass_later || (failures[i].may_pass_later && level == KernelLevel::plain);
        }
    }
    time_kernels(device, verdict, patience);
    if (!may_pass_later) keep(file, verdict);
    file.save();
    return verdict;
}

std::optional<Verdict> kept_verdict(const DeviceInfo& device) {
    try {
        const VerdictFile file(device);
        Verdict verdict;
        for (size_t i = 0; i < kernel_families; ++i) {
            const Json& stored = file.contents.at(name_of(static_cast<KernelFamily>(i)));
            const KernelChoice choice{stored.at("level"), stored.at("tile_shape")};
            if (choice.level > KernelLevel::plain || choice.tile_shape < 0 ||
                choice.tile_shape >= device.tile_shapes[i])
                return std::nullopt;
            verdict.families[i] = {choice, stored.at("fault"), stored.value("unusable", false),
                                   stored.value("rate", 0.0)};
        }
        return verdict;
    } catch (const std::exception&) {
        return std::nullopt;
    }
}

bool was_tried(const DeviceInfo& device) {
    return kept_verdict(device) || VerdictFile(device).contents.contains("tried_as_rival");
}

DeviceOptions checked_options(const DeviceInfo& device, const DeviceOptions& wanted, const Patience& patience) {
    std::optional<Verdict> verdict = kept_verdict(device);
    if (!verdict) {
        log::info("checking the kernels on {}, once for this driver and build", device.name);
        verdict = judge(device, patience);
    }
    for (size_t i = 0; i < kernel_families; ++i) {
        const FamilyVerdict& family_verdict = verdict->families[i];
        const char* family = name_of(static_cast<KernelFamily>(i));
        if (family_verdict.unusable)
            fail("{} cannot run the kernel for {}: {}. 'quern doctor' tries again", device.name, family,
                 family_verdict.fault);
        if (family_verdict.fault.empty()) continue;
        log::warning("{} uses the slower {} kernel for {}, since with a faster one {}. 'quern doctor' tries again",
                     device.name, name_of(family_verdict.choice.level), family, family_verdict.fault);
    }
    if (VerdictFile file(device); file.contents.erase("used") > 0) file.save();
    return verdict->applied_to(wanted);
}

}  // namespace quern::doctor
