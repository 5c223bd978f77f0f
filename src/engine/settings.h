#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "device/device.h"
#include "formats/tensor_type.h"
#include "models/drafter_kind.h"

namespace quern {

struct CacheSettings {
    /// The most snapshots kept along one conversation (`--ctx-checkpoints`). 0 turns off all reuse.
    int32_t checkpoints = 32;
    /// The host tier's budget (`--cache-ram`). 0 turns the tier off.
    uint64_t host_bytes = uint64_t{8} << 30;
    /// The disk tier's folder, which is created. Empty turns the tier off.
    std::string disk_folder;
    uint64_t disk_bytes = uint64_t{32} << 30;
};

inline constexpr int32_t most_draft_tokens = 15;

struct SpeculationSettings {
    enum class History : uint8_t { automatic, full, sparse };

    /// The drafter that is wanted. Absent means whatever `draft_path` or else the model has, as far as memory allows.
    std::optional<DrafterKind> drafter;
    bool from_context = true;
    std::string draft_path;
    int32_t most_drafts = most_draft_tokens;
    /// So many are made even where they seem not to pay.
    int32_t least_drafts = 0;
    /// Which prompt tokens the MTP layer sees.
    History history = History::automatic;

    static SpeculationSettings none() { return {DrafterKind::none, false}; }
};

/// A zero asks the engine to choose.
struct EngineSettings {
    std::string device;  ///< empty for the best
    DeviceOptions device_options;
    /// Tokens in the page pool, which all requests share and one may fill (`-c`).
    int32_t context = 0;
    /// Requests that run at once (`-np`). More wait their turn.
    int32_t slots = 0;
    /// The largest prompt batch (`-ub`).
    int32_t prompt_rows = 0;
    /// Rows of one step whose logits are wanted, if that is more than one for each slot.
    int32_t logit_rows = 0;
    TensorType key_type = TensorType::f16;
    TensorType value_type = TensorType::f16;
    bool warm_up = true;
    CacheSettings cache;
    SpeculationSettings speculation;
};

}  // namespace quern
