#include "doctor/verdict.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/system.h"
#include "device/loader.h"
#include "doctor/trials.h"

namespace quern::doctor {
namespace {

constexpr int format_version = 1;

std::filesystem::path path_for(const DeviceInfo& device) {
    return fmt::format("{}/quern/devices/{}.json", user_cache_folder(), device.name);
}

Json identity_of(const DeviceInfo& device) {
    const std::string code = code_path(device.name);
    return {{"version", format_version},
            {"description", device.description},
            {"driver", device.driver},
            {"build", fmt::format("{} {}", std::filesystem::file_size(code),
                                  std::filesystem::last_write_time(code).time_since_epoch().count())}};
}

/// A file that is damaged, or of another version, only costs a new trial.
std::optional<Verdict> recall(const DeviceInfo& device) {
    try {
        const Json kept = parse_json(read_file(path_for(device).string()), "the verdict");
        if (kept.at("for") != identity_of(device)) return std::nullopt;
        Verdict verdict;
        for (size_t i = 0; i < kernel_families; ++i) {
            const Json& own = kept.at(name_of(static_cast<KernelFamily>(i)));
            const KernelChoice choice{own.at("level"), own.at("tile_shape")};
            if (choice.level > KernelLevel::plain || choice.tile_shape < 0 ||
                choice.tile_shape >= device.tile_shapes[i])
                return std::nullopt;
            verdict.families[i] = {choice, own.at("fault")};
        }
        return verdict;
    } catch (const std::exception&) {
        return std::nullopt;
    }
}

void keep(const DeviceInfo& device, const Verdict& verdict) {
    try {
        Json kept{{"for", identity_of(device)}};
        for (size_t i = 0; i < kernel_families; ++i) {
            const FamilyVerdict& own = verdict.families[i];
            kept[name_of(static_cast<KernelFamily>(i))] = {
                {"level", own.choice.level}, {"tile_shape", own.choice.tile_shape}, {"fault", own.fault}};
        }
        std::filesystem::create_directories(path_for(device).parent_path());
        AtomicFile file(path_for(device).string());
        file.write(kept.dump(2));
        file.commit();
    } catch (const std::exception& error) {
        log::warning("{} will be checked again at the next start: {}", device.name, error.what());
    }
}

}  // namespace

DeviceOptions Verdict::applied_to(DeviceOptions options) const {
    for (size_t i = 0; i < kernel_families; ++i) {
        if (families[i].choice.level >= options.kernels[i].level) options.kernels[i] = families[i].choice;
    }
    return options;
}

Verdict judge(const DeviceInfo& device, std::chrono::seconds patience) {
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
        const std::vector<Outcome> outcomes = run_trials(device.name, trials, patience);
        std::array<double, kernel_families> fastest{};
        std::array<std::string, kernel_families> failures;
        for (size_t i = 0; i < trials.size(); ++i) {
            const auto index = static_cast<size_t>(trials[i].family);
            FamilyVerdict& family = verdict.families[index];
            const double seconds = outcomes[i].measurements.empty() ? 0 : outcomes[i].measurements[0].seconds;
            log::debug("{} {}, shape {}: {:.3f} ms {}", name_of(level), name_of(trials[i].family),
                       trials[i].options.kernels[index].tile_shape, 1e3 * seconds, outcomes[i].failure);
            if (!outcomes[i].failure.empty()) {
                failures[index] = outcomes[i].failure;
            } else if (std::exchange(family.unusable, false) || seconds < 0.98 * fastest[index]) {
                // A later shape must win by more than the noise.
                family.choice = trials[i].options.kernels[index];
                fastest[index] = seconds;
            }
        }
        for (size_t i = 0; i < kernel_families; ++i) {
            if (verdict.families[i].unusable) verdict.families[i].fault = failures[i];
        }
    }
    if (std::none_of(verdict.families.begin(), verdict.families.end(), [](auto& own) { return own.unusable; }))
        keep(device, verdict);
    return verdict;
}

bool is_judged(const DeviceInfo& device) {
    return recall(device).has_value();
}

DeviceOptions checked_options(const DeviceInfo& device, const DeviceOptions& wanted, std::chrono::seconds patience) {
    std::optional<Verdict> verdict = recall(device);
    if (!verdict) {
        log::info("checking the kernels on {}, once for this driver and build", device.name);
        verdict = judge(device, patience);
    }
    for (size_t i = 0; i < kernel_families; ++i) {
        const FamilyVerdict& own = verdict->families[i];
        const char* family = name_of(static_cast<KernelFamily>(i));
        if (own.unusable) fail("{} cannot run the kernel for {}: {}", device.name, family, own.fault);
        if (own.fault.empty()) continue;
        log::warning("{} uses the slower {} kernel for {}, since with a faster one {}. 'quern doctor' tries again",
                     device.name, name_of(own.choice.level), family, own.fault);
    }
    return verdict->applied_to(wanted);
}

}  // namespace quern::doctor
