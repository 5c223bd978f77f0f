#pragma once

#include <vector>

#include "backends/gpu/kernel_table.h"

/// The table of Vulkan's shaders.
namespace quern::gpu {

WeightKernels host_tile_kernels();
std::vector<Launch> matvec(const Matvec& product, const DeviceTraits& traits);
Launch int8_weights(const Int8WeightArgs& args, const DeviceTraits& traits);

Launch row_kernel(const RowArgs& args);
Launch head_norm(const Batch& batch, const float* residual, const RmsNorm& norm, float* hidden,
                 const InputRows& output);
Launch draft_kernel(const DraftArgs& args);
Launch scale_rows(const Batch& batch, const InputRows& input, uint16_t* scaled, float* scales);
Launch add_splits(const AddSplitsArgs& args);
Launch balance_columns(const Int8InputArgs& args);
Launch int8_input(const Int8InputArgs& args);
Launch int8_gemm(const Int8Gemm& product, const DeviceTraits& traits);
Launch route(const RouteArgs& args);
Launch sort_pairs(const SortedPairs& pairs);
Launch spread_rows(const SortedPairs& pairs, const InputRows& input, uint16_t* spread);
Launch mix_experts(const MixExperts& mix);
Launch look_up_experts(const ExpertLookup& lookup);
Launch copy_experts(const ExpertCopy& copy, const DeviceTraits& traits);
Launch prepare_attention(const AttentionArgs& attention);
Launch copy_kv(const AttentionArgs& attention, std::byte* f16_pages, const DeviceTraits& traits);
std::vector<Launch> attend(const AttentionArgs& attention, const DeviceTraits& traits);
std::vector<Launch> attend_selected(const AttentionArgs& attention, const SelectionRows& selection,
                                    const DeviceTraits& traits);
Launch finish_attention(const AttentionArgs& attention);
Launch select_blocks(const SelectBlocksArgs& args);
Launch stream_kernel(const StreamArgs& args);
Launch delta_recurrence(const DeltaNetArgs& delta_net, const DeviceTraits& traits);
Launch delta_convolve(const DeltaNetArgs& delta_net);
Launch delta_solve(const DeltaNetArgs& delta_net, const DeviceTraits& traits);
Launch delta_scan(const DeltaNetArgs& delta_net, const DeviceTraits& traits);
Launch delta_gate(const DeltaNetArgs& delta_net);
Launch mamba2_recurrence(const Mamba2Args& mamba);
Launch mamba2_convolve(const Mamba2Args& mamba);
Launch mamba2_scan(const Mamba2Args& mamba, const DeviceTraits& traits);
Launch mamba2_outputs(const Mamba2Args& mamba, const DeviceTraits& traits);
Launch adjust_logits(const SampleArgs& sample);
Launch sample_tokens(const SampleArgs& sample);

inline const KernelTable& vulkan_kernels() {
    static const KernelTable table{
        .host_tiles = host_tile_kernels(),
        .row_kernel = row_kernel,
        .head_norm = head_norm,
        .draft_kernel = draft_kernel,
        .scale_rows = scale_rows,
        .add_splits = add_splits,
        .balance_columns = balance_columns,
        .int8_input = int8_input,
        .int8_gemm = int8_gemm,
        .route = route,
        .sort_pairs = sort_pairs,
        .spread_rows = spread_rows,
        .mix_experts = mix_experts,
        .look_up_experts = look_up_experts,
        .copy_experts = copy_experts,
        .prepare_attention = prepare_attention,
        .copy_kv = copy_kv,
        .attend = attend,
        .attend_selected = attend_selected,
        .finish_attention = finish_attention,
        .select_blocks = select_blocks,
        .stream_kernel = stream_kernel,
        .delta_recurrence = delta_recurrence,
        .delta_convolve = delta_convolve,
        .delta_solve = delta_solve,
        .delta_scan = delta_scan,
        .delta_gate = delta_gate,
        .mamba2_recurrence = mamba2_recurrence,
        .mamba2_convolve = mamba2_convolve,
        .mamba2_scan = mamba2_scan,
        .mamba2_outputs = mamba2_outputs,
        .adjust_logits = adjust_logits,
        .sample_tokens = sample_tokens,
    };
    return table;
}

}  // namespace quern::gpu
