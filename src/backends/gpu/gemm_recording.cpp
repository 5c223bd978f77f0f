#include "backends/gpu/gemm_recording.h"

#include <algorithm>
#include <bit>

#include "backends/gpu/gemm_splits.h"
#include "backends/gpu/layouts.h"

namespace quern::gpu {
namespace {

void add_matrix(PackedGemm& gemm, int32_t index, const PackedMatrix& weights, int32_t first_channel, bool in_panels) {
    const auto tile_bytes = static_cast<int32_t>(packed_bytes(weights.type, 1, weights.columns, in_panels));
    gemm.matrices[index] = {weights, gemm.channel_blocks, first_channel, tile_bytes};
    gemm.channel_blocks += ceil_div(weights.rows, gemm_channels);
}

/// The launch, with what a trace says of it. `share` is the part of the batch's rows that it multiplies, on average.
Launch traced(decltype(WeightKernels::gemm) kernel, const PackedGemm& gemm, const DeviceTraits& traits,
              double share = 1) {
    Launch launch = kernel(gemm, traits);
    if (traits.unit_for(KernelFamily::gemm) == MatrixUnit::none) launch.name = "gemm_plain";
    for (const GemmMatrix& matrix : gemm.matrices) {
        launch.flops += 2.0 * share * gemm.most_rows * matrix.weights.rows * gemm.depth;
        launch.bytes +=
            static_cast<double>(matrix.weights.bytes()) * std::clamp(gemm.groups.experts, 1, gemm.most_rows);
    }
    return launch;
}

/// Each launch takes as many of the matrix's rows, or whole experts, as one fetch brings.
void record_fetched(Recording& recording, const PackedGemm& whole, const PackedMatrix& matrix, int32_t first_channel,
                    const int32_t* chosen_experts, const DeviceTraits& traits) {
    const int32_t all = matrix.rows * std::max(whole.groups.experts, 1);
    const int32_t together = rows_in_a_fetch(matrix, whole.grouped() ? matrix.rows : gemm_channels);
    for (int32_t first = 0; first < all; first += together) {
        PackedMatrix part = rows_of(matrix, first, std::min(together, all - first), false);
        part.data = recording.fetch(part.data, packed_bytes(part.type, part.rows, part.columns, false));
        PackedGemm gemm = whole;
        double share = 1;
        if (whole.grouped()) {
            share = static_cast<double>(part.rows) / all;
            gemm.groups.first_expert = first / matrix.rows;
            gemm.groups.experts = part.rows / matrix.rows;
            part.rows = matrix.rows;
            recording.fetches.back().experts = {gemm.groups.first_expert, gemm.groups.experts, whole.groups.experts,
                                                nullptr, chosen_experts};
        }
        add_matrix(gemm, 0, part, first_channel + (whole.grouped() ? 0 : first), false);
        recording.add(traced(recording.kernels.host_tiles.gemm, gemm, traits, share));
    }
}

/// The same for a matrix whose experts the product's caller fetches, in the device's own layout.
void record_fetched_experts(const Runtime& runtime, Recording& recording, const PackedGemm& whole,
                            const GemmProduct& product, size_t index, int32_t first_channel) {
    PackedMatrix part = product.matrices[index];
    const int32_t all = whole.groups.experts;
    const int32_t together = rows_in_a_fetch(part, part.rows) / part.rows;
    for (int32_t first = 0; first < all; first += together) {
        PackedGemm gemm = whole;
        gemm.groups.first_expert = first;
        gemm.groups.experts = std::min(together, all - first);
        part.data = product.fetch_experts(index, first, gemm.groups.experts);
        add_matrix(gemm, 0, part, first_channel, runtime.weights().uses_panels());
        recording.add(traced(runtime.weights().gemm, gemm, runtime.traits(), 1.0 * gemm.groups.experts / all));
    }
}

PackedGemm gemm_without_matrices(const GemmProduct& product, const OutputRows& sums) {
    return {.counts = product.batch.counts,
            .most_rows = product.batch.shape.rows,
            .input = product.input.values,
            .depth = product.input.width,
            .body = {.split_columns = round_up(product.input.width, gemm_split_columns),
                     .stride = sums.stride,
                     .sums = reinterpret_cast<uint16_t*>(sums.values)},
            .tail = {.first_channel = sums.stride},
            .groups = product.groups};
}

/// Splits the depth where that fills the device better, and then adds the parts.
void record_split(Recording& recording, const GemmProduct& product, const PackedGemm& whole,
                  decltype(WeightKernels::gemm) kernel, const DeviceTraits& traits, int32_t resident) {
    auto* parts = recording.take<uint16_t>(split_capacity(whole.most_rows, whole.body.stride, traits));
    const PackedGemm gemm = with_splits(whole, parts, traits, resident);
    recording.add(traced(kernel, gemm, traits));
    if (!gemm.is_split()) return;
    if (product.may_leave_parts && gemm.tail_blocks == 0) {
        recording.left_parts = gemm.body;
    } else {
        recording.add(
            recording.kernels.add_splits({gemm.counts, gemm.most_rows, gemm.body, gemm.tail, whole.body.sums}));
    }
}

}  // namespace

int32_t tallest_gemm_block(const DeviceTraits& traits, int32_t rows) {
    const MatrixUnit unit = traits.unit_for(KernelFamily::gemm);
    if (unit == MatrixUnit::none) return 64;
    if (traits.lanes < 32) return 8 * traits.lanes;
    const bool tall = traits.options[KernelFamily::gemm].tile_shape == tall_gemm_shape && rows >= 512 &&
                      traits.shared_bytes >= 48 * 1024;
    return tall ? 256 : 128;
}

int32_t gemm_block_rows(const Runtime& runtime, int32_t rows) {
    const int32_t most =
        runtime.weights().uses_panels() ? tallest_panel_gemm_block : tallest_gemm_block(runtime.traits(), rows);
    return std::clamp(static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(rows))), least_gemm_rows, most);
}

void record_packed_gemm(const Runtime& runtime, Recording& recording, const GemmProduct& product) {
    const DeviceTraits traits = runtime.traits();
    const int32_t rows = product.batch.shape.rows;
    const int32_t depth = product.input.width;
    const OutputRows sums = product_sums(recording, product);
    PackedGemm unscaled = gemm_without_matrices(product, sums);
    unscaled.block_rows = unscaled.grouped() ? product.groups.expert_block_rows : gemm_block_rows(runtime, rows);

    PackedGemm scaled = unscaled;
    const bool fetches = std::ranges::any_of(product.matrices, &PackedMatrix::on_host);
    const bool in_panels = runtime.weights().uses_panels();
    if (fetches || !in_panels) {
        auto* values = recording.take<uint16_t>(uint64_t{1} * (rows + scaled_input_padding) * depth);
        auto* scales = recording.take<float>(rows);
        recording.add(recording.kernels.scale_rows(product.batch, product.input, values, scales));
        scaled.input = values;
        scaled.row_scales = scales;
    }

    PackedGemm resident = in_panels ? unscaled : scaled;
    int32_t count = 0;
    int32_t first_channel = 0;
    for (const PackedMatrix& matrix : product.matrices) {
        if (product.fetch_experts) {
            record_fetched_experts(runtime, recording, resident, product, &matrix - product.matrices.data(),
                                   first_channel);
        } else if (matrix.on_host) {
            record_fetched(recording, scaled, matrix, first_channel, product.chosen_experts, traits);
        } else {
            add_matrix(resident, count++, matrix, first_channel, in_panels);
        }
        first_channel += matrix.rows;
    }
    if (!fetches && !resident.grouped()) {
        const int32_t blocks = in_panels || resident.block_rows >= 128 ? 2 : resident.block_rows == 64 ? 3 : 4;
        record_split(recording, product, resident, runtime.weights().gemm, traits, blocks);
    } else if (count > 0) {
        recording.add(traced(runtime.weights().gemm, resident, traits));
    }
    finish_product(recording, product, sums);
}

void record_platform_gemm(const Runtime& runtime, Recording& recording, const GemmProduct& product,
                          const uint16_t* input, int32_t block_rows, decltype(WeightKernels::gemm) kernel) {
    const OutputRows sums = product_sums(recording, product);
    PackedGemm gemm = gemm_without_matrices(product, sums);
    gemm.input = input;
    gemm.block_rows = block_rows;
    int32_t count = 0;
    int32_t first_channel = 0;
    for (const PackedMatrix& matrix : product.matrices) {
        add_matrix(gemm, count++, matrix, first_channel, runtime.weights().uses_panels());
        first_channel += matrix.rows;
    }
    if (gemm.grouped()) {
        recording.add(traced(kernel, gemm, runtime.traits()));
    } else {
        record_split(recording, product, gemm, kernel, runtime.traits(), 1);
    }
    finish_product(recording, product, sums);
}

}  // namespace quern::gpu
