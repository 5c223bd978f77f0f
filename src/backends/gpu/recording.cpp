#include "backends/gpu/recording.h"

#include "backends/gpu/layouts.h"

namespace quern::gpu {
namespace {

constexpr uint64_t most_fetch_bytes = uint64_t{40} << 20;
/// Of the experts that are expanded together.
constexpr int64_t most_expanded_weights = int64_t{64} << 20;

uint16_t* advanced(uint16_t* values, int64_t count) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): null-based while only measuring
    return reinterpret_cast<uint16_t*>(reinterpret_cast<uintptr_t>(values) + 2 * count);
}

void record_expansion(Recording& recording, const PackedMatrix& matrix, const WeightKernels& kernels,
                      uint16_t* expanded) {
    if (!matrix.on_host) return recording.add(kernels.expand(matrix, expanded));
    const auto together = 32 * static_cast<int32_t>(std::max<uint64_t>(
                                   1, most_fetch_bytes / packed_bytes(matrix.type, 32, matrix.columns, false)));
    for (int32_t first = 0; first < matrix.rows; first += together) {
        PackedMatrix part = rows_of(matrix, first, std::min(together, matrix.rows - first), false);
        part.data = recording.fetch(part.data, packed_bytes(part.type, part.rows, part.columns, false));
        recording.add(host_tile_kernels().expand(part, advanced(expanded, int64_t{first} * matrix.columns)));
    }
}

void record_grouped_product(Recording& recording, const WideProduct& product, const WeightKernels& kernels,
                            const std::function<Launch(const Gemm&)>& multiply) {
    const int32_t all = product.groups.experts;
    const int32_t channels = product.matrices[0].rows;
    const int64_t size = int64_t{channels} * product.input.width;
    const auto together = static_cast<int32_t>(std::clamp<int64_t>(most_expanded_weights / size, 1, all));
    auto* weights = recording.take<uint16_t>(together * size);
    const OutputRows sums = product_sums(recording, product);
    auto* output = reinterpret_cast<uint16_t*>(sums.values);
    for (const PackedMatrix& matrix : product.matrices) {
        for (Groups groups = product.groups; groups.first_expert < all; groups.first_expert += together) {
            groups.experts = std::min(together, all - groups.first_expert);
            groups.share = static_cast<float>(groups.experts) / static_cast<float>(all);
            record_expansion(
                recording,
                rows_of(matrix, groups.first_expert * channels, groups.experts * channels, kernels.uses_panels()),
                kernels, weights);
            recording.add(multiply({product.input.values, weights, output, product.batch.shape.rows, channels,
                                    product.input.width, sums.stride, nullptr, groups}));
            recording.launches.back().name = "experts_gemm";
        }
        output = advanced(output, channels);
    }
    finish_product(recording, product, sums);
}

}  // namespace

OutputRows product_sums(Recording& recording, const WideProduct& product) {
    if (!product.activates()) return product.output;
    const int32_t stride = OutputRows::stride_of(product.channels());
    return {recording.take<std::byte>(uint64_t{2} * product.batch.shape.rows * stride), product.channels(), stride};
}

void finish_product(Recording& recording, const WideProduct& product, const OutputRows& sums) {
    if (!product.activates()) return;
    recording.add(activate(
        {product.batch, sums, product.activation, product.next, product.groups.pieces, product.groups.piece_count}));
}

void record_expanded_product(Recording& recording, const WideProduct& product, const WeightKernels& kernels,
                             const std::function<Launch(const Gemm&)>& multiply) {
    if (product.groups.experts > 0) return record_grouped_product(recording, product, kernels, multiply);
    const int32_t depth = product.input.width;
    const int32_t channels = round_up(product.channels(), tile_rows);
    auto* weights = recording.take<uint16_t>(uint64_t{1} * channels * depth);
    uint16_t* next = weights;
    for (const PackedMatrix& matrix : product.matrices) {
        record_expansion(recording, matrix, kernels, next);
        recording.launches.back().independent = &matrix != product.matrices.data() && !matrix.on_host;
        next = advanced(next, int64_t{matrix.rows} * depth);
    }
    const OutputRows sums = product_sums(recording, product);
    recording.add(multiply({product.input.values, weights, reinterpret_cast<uint16_t*>(sums.values),
                            product.batch.shape.rows, channels, depth, sums.stride}));
    finish_product(recording, product, sums);
}

}  // namespace quern::gpu
