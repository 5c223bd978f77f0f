#pragma once

#include <vector>

#include "backends/gpu/int8_products.h"

/// A back end's kernels, as functions that make launches. The entries are references, so a table that leaves one out
/// does not compile.
namespace quern::gpu {

struct DraftArgs;
struct ExpertLookup;
struct ExpertCopy;
struct RowArgs;
struct SelectBlocksArgs;
struct SelectionRows;
struct StreamArgs;

/// The kernels that know how weights are laid out.
struct WeightKernels {
    Launch (&embed)(const EmbedArgs& embed);
    /// In two launches where a matrix unit takes only some of the matrices.
    std::vector<Launch> (&matvec)(const Matvec& product, const DeviceTraits& traits);
    Launch (&gemm)(const PackedGemm& product, const DeviceTraits& traits);
    Launch (&int8_weights)(const Int8WeightArgs& args, const DeviceTraits& traits);
    /// Into row-major bf16, for a vendor's library. Vulkan has none.
    Launch (*expand)(const PackedMatrix& matrix, uint16_t* expanded) = nullptr;
    /// Only for panels: from `destination.rows` rows of GGUF blocks. The host packs host tiles and table types.
    Launch (*repack)(const std::byte* stored, const PackedMatrix& destination) = nullptr;

    bool uses_panels() const { return repack != nullptr; }
};

struct KernelTable {
    WeightKernels host_tiles;

    /// Every RowOperation, and the same kernels where other operations need them.
    Launch (&row_kernel)(const RowArgs& args);
    Launch (&head_norm)(const Batch& batch, const float* residual, const RmsNorm& norm, float* hidden,
                        const InputRows& output);
    /// Those behind every DraftOperation.
    Launch (&draft_kernel)(const DraftArgs& args);

    /// Converts a GEMM's input from bf16 to f16, scaling each row into range by a power of two; `scales` gets what
    /// undoes that. The middle two of every four columns change places, since weights decode more cheaply in that
    /// order.
    Launch (&scale_rows)(const Batch& batch, const InputRows& input, uint16_t* scaled, float* scales);
    Launch (&add_splits)(const AddSplitsArgs& args);

    // backends/gpu/int8_products.h, in order.
    Launch (&balance_columns)(const Int8InputArgs& args);
    Launch (&int8_input)(const Int8InputArgs& args);
    Launch (&int8_gemm)(const Int8Gemm& product, const DeviceTraits& traits);

    Launch (&route)(const RouteArgs& args);
    Launch (&sort_pairs)(const SortedPairs& pairs);
    /// Copies each row to the places of its pairs.
    Launch (&spread_rows)(const SortedPairs& pairs, const InputRows& input, uint16_t* spread);
    Launch (&mix_experts)(const MixExperts& mix);
    // backends/gpu/expert_cache_args.h, in order.
    Launch (&look_up_experts)(const ExpertLookup& lookup);
    Launch (&copy_experts)(const ExpertCopy& copy, const DeviceTraits& traits);

    /// Norms, RoPE and rotation; stores keys and values in the KV cache, and queries in the workspace.
    Launch (&prepare_attention)(const AttentionArgs& attention);
    Launch (&copy_kv)(const AttentionArgs& attention, std::byte* f16_pages, const DeviceTraits& traits);
    /// In several launches where one would run for too long.
    std::vector<Launch> (&attend)(const AttentionArgs& attention, const DeviceTraits& traits);
    /// In its place, for sparse attention.
    std::vector<Launch> (&attend_selected)(const AttentionArgs& attention, const SelectionRows& selection,
                                           const DeviceTraits& traits);
    /// Joins the splits and applies sinks, the inverse rotation and the gate.
    Launch (&finish_attention)(const AttentionArgs& attention);
    Launch (&select_blocks)(const SelectBlocksArgs& args);
    Launch (&stream_kernel)(const StreamArgs& args);

    /// Token by token: for small batches, and for prefill where the chunked form has no matrix unit to run on.
    Launch (&delta_recurrence)(const DeltaNetArgs& delta_net, const DeviceTraits& traits);
    // The chunked form, in order.
    Launch (&delta_convolve)(const DeltaNetArgs& delta_net);
    Launch (&delta_solve)(const DeltaNetArgs& delta_net, const DeviceTraits& traits);
    Launch (&delta_scan)(const DeltaNetArgs& delta_net, const DeviceTraits& traits);
    Launch (&delta_gate)(const DeltaNetArgs& delta_net);

    /// The same two forms of Mamba-2.
    Launch (&mamba2_recurrence)(const Mamba2Args& mamba);
    Launch (&mamba2_convolve)(const Mamba2Args& mamba);
    Launch (&mamba2_scan)(const Mamba2Args& mamba, const DeviceTraits& traits);
    Launch (&mamba2_outputs)(const Mamba2Args& mamba, const DeviceTraits& traits);

    Launch (&adjust_logits)(const SampleArgs& sample);
    Launch (&sample_tokens)(const SampleArgs& sample);
};

}  // namespace quern::gpu
