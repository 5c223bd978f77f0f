#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/settings.h"
#include "formats/model_file.h"
#include "models/drafter.h"
#include "models/weights.h"

namespace quern {

/// One way to set up speculation.
struct DraftingChoice {
    DrafterKind kind = DrafterKind::none;
    /// Absent where the drafter is in the model's own file.
    std::optional<ModelFile> file;
    bool coarse_head = false;
};

/// Fastest first, and smallest last. An Error if the settings ask for a drafter that the files do not have.
std::vector<DraftingChoice> drafting_choices(const ModelFile& file, const SpeculationSettings& settings);

/// The model and its drafter, with places for their weights.
struct Networks {
    Networks(const ModelFile& file, const DraftingChoice& choice, const SpeculationSettings& settings,
             const Placement& placement, const Device& device, Arena& arena, Arena& host_arena);

    /// Afterwards the files are not used.
    void load(Device& device);

    Model model;
    std::unique_ptr<Drafter> drafter;
    bool offloads = false;
    bool speculates = false;
    /// Whether the drafter sees only some pages of a prompt.
    bool sparse_history = false;

private:
    std::vector<std::unique_ptr<Weights>> weights_;
};

}  // namespace quern
