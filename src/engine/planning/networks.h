#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/planning/expert_caches.h"
#include "engine/settings.h"
#include "formats/model_file.h"
#include "models/drafter.h"
#include "models/vision.h"

namespace quern {

/// One way to set up speculation.
struct DraftingChoice {
    DrafterKind kind = DrafterKind::none;
    /// Absent where the drafter is in the model's own file.
    std::optional<ModelFile> file;
    /// Whether it drafts with a copy of the model's head that is coarse, or short, or both.
    bool copies_head = false;
    /// Why there is none, if that is not for lack of room.
    std::string_view obstacle;
    /// Whether an MTP layer runs beside a DFlash drafter, and its file if that is not the model's.
    bool with_mtp = false;
    std::optional<ModelFile> mtp_file;

    /// As `--spec-type` has it.
    std::string name() const { return std::string(name_of(kind)) + (with_mtp ? ",draft-mtp" : ""); }
};

/// The shapes of the whole model, without places.
Model outline_of(const ModelFile& file, const Device& device);

/// Fastest first, and smallest last. An Error if the settings ask for a drafter that the files do not have.
std::vector<DraftingChoice> drafting_choices(const ModelFile& file, const SpeculationSettings& settings);

/// Which networks run, and where.
struct Arrangement {
    DraftingChoice drafting;
    std::optional<ModelFile> projector;
    Placement placement;
    bool by_tensor = false;
    std::vector<double> cuts{0, 1};  ///< as in Partition
    bool cpu_may_assist = true;
};

/// Its drafting, or none if the split keeps the drafter from the caches that it must read. `whole` is the model's
/// outline.
DraftingChoice possible_drafting(const Arrangement& arrangement, const Model& whole);

/// One device's share of the model, its drafter and its vision encoder, with places for their weights.
struct Networks {
    Networks(const ModelFile& file, const Arrangement& arrangement, const SpeculationSettings& settings, int32_t index,
             const Device& device, Arena& arena, Arena& host_arena);

    /// As Weights::load. Afterwards the files are not used, except for a table of n-grams.
    void load(Device& device, Device& host);

    Model model;
    std::unique_ptr<Drafter> drafter;
    /// On the device that embeds.
    std::unique_ptr<VisionEncoder> vision;
    /// Whether each image must be a step of its own, since its cells see each other.
    bool takes_images_whole = false;
    ExpertCaches expert_caches;
    /// Whether the CPU multiplies some matrices.
    bool offloads = false;
    /// Whether it does so in batches of any size, since they are mapped.
    bool maps_weights = false;
    /// Whether the CPU and the GPU may divide a prompt's experts.
    bool divides_experts = false;
    bool speculates = false;
    /// Whether a drafter runs on any device.
    bool drafts = false;
    /// Whether the drafter sees only some pages of a prompt.
    bool sparse_history = false;
    /// Of the drafters' head if it skips tokens, and otherwise 0.
    int32_t short_head_rows = 0;

private:
    std::vector<std::unique_ptr<Weights>> weights_;
};

}  // namespace quern
