#include "app/drafter_search.h"

#include <algorithm>
#include <exception>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/units.h"
#include "device/loader.h"
#include "engine/networks.h"
#include "formats/side_files.h"

namespace quern {
namespace {

bool wants_drafter(const SpeculationSettings& settings) {
    return settings.drafter != DrafterKind::none && settings.most_drafts > 0;
}

/// MTP comes first unless DFlash is asked for: it is trained with the model, and today's dflash-*.gguf files are
/// often DFlash2, which only their headers tell.
std::vector<GgufRole> side_file_roles(const SpeculationSettings& settings) {
    if (settings.drafter == DrafterKind::dflash) return {GgufRole::dflash, GgufRole::mtp};
    return {GgufRole::mtp, GgufRole::dflash};
}

std::string repository_of(const std::string& hub_name) {
    return ascii_upper(hub_name.substr(0, hub_name.find(':')));
}

std::string fetch_named_drafter(const SpeculationSettings& asked, const ModelSettings& model) {
    HubOptions hub = model.hub;
    hub.file.clear();
    hub.with_projector = false;
    hub.roles = side_file_roles(asked);
    hub.roles.push_back(GgufRole::other_drafter);
    // Another repository's model is meant as a small model, though it may have side files too.
    const bool as_small_model = asked.drafter ? asked.drafter == DrafterKind::small_model
                                              : repository_of(model.draft_hub_name) != repository_of(model.hub_name);
    hub.roles.insert(as_small_model ? hub.roles.begin() : hub.roles.end(), GgufRole::model);
    return fetch_model(model.draft_hub_name, hub).path;
}

class DrafterSearch {
public:
    DrafterSearch(const SpeculationSettings& asked, const ModelSettings& model, const ModelFile& file)
        : asked_(asked), model_(model), file_(file), device_(open_planning_device(gibibyte, 0)) {}

    SpeculationSettings run() {
        // A fault of the model itself must not be blamed on a drafter.
        outline_of(file_, *device_);
        if (try_named()) return found_;
        for (const GgufRole role : side_file_roles(asked_)) {
            if (try_role(role)) return report_found();
        }
        explain_absence();
        found_ = asked_;
        found_.drafter = DrafterKind::none;
        found_.draft_path.clear();
        return found_;
    }

private:
    bool try_named() {
        std::string path = asked_.draft_path;
        try {
            if (!model_.draft_hub_name.empty()) path = fetch_named_drafter(asked_, model_);
        } catch (const std::exception& error) {
            warn(model_.draft_hub_name, error.what());
            return false;
        }
        return !path.empty() && try_drafter(path, asked_.drafter, false);
    }

    bool try_role(GgufRole role) {
        const DrafterKind kind = role == GgufRole::mtp ? DrafterKind::mtp : DrafterKind::dflash;
        // A kind that was asked for is kept even where memory is short. One that stands in for it is not.
        const auto insisted = asked_.drafter == kind ? asked_.drafter : std::nullopt;
        if (kind == DrafterKind::mtp && drafter_kind_of(file_) == kind && try_drafter("", insisted, true)) return true;
        for (const SideFile& candidate : side_files_of(file_, role)) {
            if (candidate.belongs || insisted) {
                if (try_drafter(candidate.path, insisted, true)) return true;
            } else if (stranger_.empty()) {
                stranger_ = candidate.path;
            }
        }
        return false;
    }

    /// Binding checks every tensor's shape and reads no weights. An empty path is the model's own MTP layer.
    bool try_drafter(const std::string& path, std::optional<DrafterKind> kind, bool unnamed) {
        if (!tried_.insert(path).second) return false;
        found_ = asked_;
        found_.drafter = kind;
        found_.draft_path = path;
        found_.draft_path_found = unnamed;
        try {
            Arena unused;
            const Networks bound(file_, {drafting_choices(file_, found_).front()}, found_, 0, *device_, unused, unused);
            return true;
        } catch (const Error& error) {
            warn(path.empty() ? "the model's MTP layer" : file_name_of(path), error.what());
            return false;
        }
    }

    void warn(const std::string& drafter, const char* reason) {
        log::warning("going on without {}: {}", drafter, reason);
        warned_ = true;
    }

    SpeculationSettings report_found() const {
        const std::string drafter = found_.draft_path.empty() ? "the model's MTP layer" : found_.draft_path;
        if (asked_.drafter && !found_.drafter) {
            log::warning("there is no drafter for --spec-type {}; drafting with {}", name_of(*asked_.drafter), drafter);
        } else if (!found_.draft_path.empty()) {
            log::info("drafting with {}", drafter);
        }
        return found_;
    }

    void explain_absence() const {
        for (const SideFile& other : side_files_of(file_, GgufRole::other_drafter)) {
            if (other.belongs && !tried_.contains(other.path))
                log::warning("going on without {}: Quern cannot run that kind of drafter yet", other.path);
        }
        if (warned_) return;
        if (asked_.drafter) {
            log::warning("there is no drafter for --spec-type {}; name one with -md", name_of(*asked_.drafter));
        } else if (!stranger_.empty()) {
            log::warning("running without a drafter: {} is named after another model; -md takes it even so", stranger_);
        } else if (!model_.hub_name.empty() && file_.architecture().starts_with("qwen35")) {
            log::warning(
                "this copy of {} lacks the MTP layer that Qwen's model has, so it generates more slowly; look for a "
                "repository that has it, often named ...-MTP-GGUF",
                model_.hub_name);
        }
    }

    const SpeculationSettings& asked_;
    const ModelSettings& model_;
    const ModelFile& file_;
    std::unique_ptr<Device> device_;
    SpeculationSettings found_;
    std::set<std::string> tried_;
    /// The first side file that was passed over for its name.
    std::string stranger_;
    bool warned_ = false;
};

}  // namespace

std::vector<GgufRole> drafters_to_download(const Settings& settings) {
    const SpeculationSettings& speculation = settings.engine.speculation;
    const bool named = !speculation.draft_path.empty() || !settings.model.draft_hub_name.empty();
    return wants_drafter(speculation) && !named ? side_file_roles(speculation) : std::vector<GgufRole>{};
}

SpeculationSettings usable_speculation(const SpeculationSettings& asked, const ModelSettings& model,
                                       const ModelFile& file) {
    return wants_drafter(asked) ? DrafterSearch(asked, model, file).run() : asked;
}

void refuse_drafter_as_model(const ModelFile& file) {
    const auto in_first_layer = [](const TensorInfo& tensor) { return tensor.name.starts_with("blk.0."); };
    if (drafter_kind_of(file) == DrafterKind::dflash || !unsupported_drafter_kind(file).empty() ||
        (has_mtp_layer(file) && std::ranges::none_of(file.tensors(), in_first_layer)))
        fail("{} is a drafter, not a whole model; give it with -md, and the model with -m", file.path());
}

}  // namespace quern
