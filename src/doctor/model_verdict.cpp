#include "doctor/model_verdict.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/log.h"
#include "doctor/probes.h"
#include "doctor/trials.h"
#include "doctor/verdict_file.h"

namespace quern::doctor {
namespace {

struct Failure {
    /// Empty if there is none.
    std::string cause;
    bool may_pass_later = false;
};

using Failures = std::array<Failure, kernel_families>;

/// One family's kernels can depend on another's, as the GEMM does on the GEMV's layout of weights. So a
/// verdict holds only for the whole choice.
std::string choice_name(const DeviceOptions& options) {
    std::string name;
    for (const KernelChoice& choice : options.kernels)
        name += fmt::format("{}{} {}", name.empty() ? "" : ", ", name_of(choice.level), choice.tile_shape);
    return name;
}

class ModelJudge {
public:
    ModelJudge(const DeviceInfo& device, const DeviceOptions& allowed, std::vector<Json> probes,
               const Patience& patience)
        : device_(device), allowed_(allowed), probes_(std::move(probes)), patience_(patience), file_(device) {}

    DeviceOptions choose() {
        DeviceOptions options = allowed_;
        Failures latest;
        for (;;) {
            Failures failures = try_probes(options);
            // The GEMM's checks include prompts so short that the GEMV takes them, so it is judged beside a right GEMV.
            if (!failures[static_cast<size_t>(KernelFamily::gemv)].cause.empty())
                failures[static_cast<size_t>(KernelFamily::gemm)] = {};
            const std::string tried = choice_name(options);
            const Failure* first = nullptr;
            for (size_t i = 0; i < kernel_families; ++i) {
                if (failures[i].cause.empty()) continue;
                if (first == nullptr) first = &failures[i];
                latest[i] = failures[i];
                if (!failures[i].may_pass_later) note_faulty(i, options.kernels[i].level);
                options.kernels[i] = after(options.kernels[i], i);
            }
            if (first == nullptr) break;
            // The fault may lie in a kernel that another family's level chooses.
            if (choice_name(options) == tried) options.set_level(KernelLevel::plain);
            if (choice_name(options) == tried)
                fail("{} cannot run this model: {}. 'quern doctor' has it tried again", device_.name, first->cause);
        }
        for (size_t i = 0; i < kernel_families; ++i) {
            if (latest[i].cause.empty()) continue;
            const KernelChoice& choice = options.kernels[i];
            const std::string replacement = choice.level == allowed_.kernels[i].level
                                                ? fmt::format("tile shape {}", choice.tile_shape)
                                                : fmt::format("{} kernel", name_of(choice.level));
            log::warning("{} uses the slower {} for {}, since with a faster one {}. 'quern doctor' has it tried again",
                         device_.name, replacement, name_of(static_cast<KernelFamily>(i)), latest[i].cause);
        }
        return options;
    }

private:
    /// The next tile shape, and when all have been tried the next level. The last choice is followed by itself.
    KernelChoice after(const KernelChoice& choice, size_t family) const {
        const int32_t shape = (choice.tile_shape + 1) % device_.tile_shapes[family];
        if (shape != allowed_.kernels[family].tile_shape % device_.tile_shapes[family]) return {choice.level, shape};
        if (choice.level == KernelLevel::plain) return choice;
        const bool has_portable = choice.level == KernelLevel::best && device_.has_own_kernels;
        return {has_portable ? KernelLevel::portable : KernelLevel::plain, shape};
    }

    void note_faulty(size_t family, KernelLevel level) {
        const size_t before = file_.contents["faulty"].size();
        file_.note_faulty(static_cast<KernelFamily>(family), level);
        if (file_.contents["faulty"].size() > before) file_.save();
    }

    /// Each probe that has been tried with these options: its failure, or an empty string.
    Json& verdicts(const DeviceOptions& options, KernelFamily family) {
        Json* place = &file_.contents;
        for (const std::string& key : {std::string("probes"), choice_name(options), std::string(name_of(family))}) {
            place = &(*place)[key];
            if (!place->is_object()) *place = Json::object();
        }
        return *place;
    }

    Failures try_probes(const DeviceOptions& options) {
        Failures failures;
        std::vector<Trial> trials;
        for (size_t i = 0; i < kernel_families; ++i) {
            Trial trial{Trial::Kind::probes, static_cast<KernelFamily>(i), options};
            const Json& known = verdicts(options, trial.family);
            for (const Json& probe : probes_) {
                const auto verdict = known.find(dump(probe));
                if (verdict == known.end() || !verdict->is_string()) {
                    if (!checks_of(probe, trial.family, device_).empty()) trial.probes.push_back(dump(probe));
                } else if (failures[i].cause.empty()) {
                    failures[i].cause = *verdict;
                }
            }
            if (failures[i].cause.empty() && !trial.probes.empty()) trials.push_back(std::move(trial));
        }
        if (trials.empty()) return failures;
        if (!std::exchange(announced_, true))
            log::info("checking this model's operations on {}, once for this driver and build", device_.name);
        const auto start = std::chrono::steady_clock::now();
        const std::vector<Outcome> outcomes = run_trials_together(device_, trials, patience_);
        log::debug("the checks with {} took {:.1f} s", choice_name(options),
                   std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        for (size_t i = 0; i < trials.size(); ++i) {
            const Outcome& outcome = outcomes[i];
            const std::vector<std::string>& probes = trials[i].probes;
            Json& known = verdicts(options, trials[i].family);
            const size_t passed = std::min<size_t>(outcome.checks, probes.size());
            for (size_t probe = 0; probe < passed; ++probe) known[probes[probe]] = "";
            if (passed < probes.size() && !outcome.may_pass_later) known[probes[passed]] = outcome.failure;
            failures[static_cast<size_t>(trials[i].family)] = {outcome.failure, outcome.may_pass_later};
        }
        file_.save();
        return failures;
    }

    const DeviceInfo& device_;
    const DeviceOptions& allowed_;
    std::vector<Json> probes_;
    Patience patience_;
    VerdictFile file_;
    bool announced_ = false;
};

}  // namespace

DeviceOptions options_for_model(const DeviceInfo& device, const DeviceOptions& allowed,
                                std::span<const Operation> operations, int32_t prompt_rows, const Patience& patience) {
    return ModelJudge(device, allowed, probes_of(operations, prompt_rows), patience).choose();
}

}  // namespace quern::doctor
