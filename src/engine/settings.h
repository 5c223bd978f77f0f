#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "device/device.h"
#include "device/group/transport.h"
#include "engine/expert_division.h"
#include "formats/tensor_type.h"
#include "models/drafter_kind.h"

namespace quern {

struct CacheSettings {
    /// The most snapshots kept along one conversation (`--ctx-checkpoints`). 0 turns off all reuse.
    int32_t checkpoints = 32;
    /// The host tier's budget (`--cache-ram`). 0 turns the tier off.
    uint64_t host_bytes = uint64_t{8} << 30;
    /// Unless it is set, the plan lowers that budget to what the host can spare.
    bool insists_on_host_bytes = false;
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
    /// Whether no flag named that file, so that it may be left out for room, as the model's own MTP layer may.
    bool draft_path_found = false;
    int32_t most_drafts = most_draft_tokens;
    /// So many are made even where they seem not to pay.
    int32_t least_drafts = 0;
    /// Which prompt tokens the MTP layer sees.
    History history = History::automatic;
    /// As in ModelSource.
    bool maps = true;
    /// Whether an MTP layer runs beside the DFlash drafter of `draft_path`: that of `mtp_path`, or else the model's.
    bool with_mtp = false;
    std::string mtp_path;
    /// If not 0, MTP and DFlash score only so many tokens: the first of the vocabulary, and the special ones at its
    /// end.
    int32_t draft_vocabulary = 0;

    static SpeculationSettings none() { return {DrafterKind::none, false}; }
};

struct FitSettings {
    /// Layers whose matrices are on the GPU (`-ngl`), counted from the last.
    std::optional<int32_t> gpu_layers;
    /// Layers whose experts stay on the host (`--n-cpu-moe`), counted from the first.
    std::optional<int32_t> host_expert_layers;
    /// The same for the feed-forward matrices of a model without experts (`--n-cpu-ffn`).
    std::optional<int32_t> host_dense_layers;
    /// Whether experts that do not fit go through a cache on the GPU, instead of staying on the host in whole layers.
    /// If it is absent they do not, unless a model's first load sets it: see app/expert_cache_choice.h.
    std::optional<bool> caches_experts;
    /// If not 0, they do so even if they fit, and the cache has room for this share of them.
    double cached_expert_share = 0;
    /// Whether the CPU multiplies some of a short prompt's experts while the others cross the bus. If it is absent, it
    /// does so where that should be faster.
    std::optional<bool> cpu_assists;
    /// By the GPU's name. The CPU assists only these: see app/cpu_assist_choice.h.
    std::map<std::string, ExpertCosts> expert_costs;
    /// Whether a quantised KV cache has an op::KvCopy. If it is absent, it does where memory is left over.
    std::optional<bool> copies_kv;
    /// Whether weights that no flag places may stay on the host.
    bool may_offload = true;
    /// Whether the host's weights lie in a mapped file. If it is absent, they do where they are larger than its memory.
    std::optional<bool> maps_weights;
    /// The bytes left free on each device, in the order of their names. The last holds for the rest.
    std::vector<uint64_t> margins;
    uint64_t limit_bytes = UINT64_MAX;
    /// By the device's name: what counts as free, since another model will have been unloaded.
    std::map<std::string, uint64_t> freed_bytes;
};

struct SplitSettings {
    enum class Mode : uint8_t { automatic, none, layer, tensor };

    Mode mode = Mode::automatic;
    /// One for each device, in any unit.
    std::vector<double> shares;
    /// The device that samples the tokens and runs the drafter, by its place in the list or by name.
    std::optional<int32_t> main_index;
    std::string main_name;
    Transport transport = Transport::automatic;
    /// By name, for devices that need other options than EngineSettings::device_options.
    std::map<std::string, DeviceOptions> options;
    DeviceWrapper wrap;
};

struct VisionSettings {
    /// The projector's GGUF file, or the model's own folder. Empty turns images off.
    std::string path;
    /// Unless it is set, the plan drops the encoder before it moves weights to the host.
    bool required = false;
    int32_t least_tokens = 64;
    /// 0 for the model's own default.
    int32_t most_tokens = 0;
    /// As in ModelSource.
    bool maps = true;
};

/// A zero, or an absent value, asks the engine to choose.
struct EngineSettings {
    std::string device;  ///< names with commas between them; empty for the best
    DeviceOptions device_options;
    /// Tokens in the page pool, which all requests share and one may fill (`-c`).
    int32_t context = 0;
    /// Requests that run at once (`-np`). More wait their turn.
    int32_t slots = 0;
    /// The largest prompt batch (`-ub`).
    int32_t prompt_rows = 0;
    /// Rows of one step whose logits are wanted, if that is more than one for each slot.
    int32_t logit_rows = 0;
    std::optional<TensorType> key_type;
    std::optional<TensorType> value_type;
    FitSettings fit;
    bool warm_up = true;
    CacheSettings cache;
    SpeculationSettings speculation;
    SplitSettings split;
    VisionSettings vision;
};

}  // namespace quern
