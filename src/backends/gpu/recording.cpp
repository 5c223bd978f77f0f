#include "backends/gpu/recording.h"

#include "backends/gpu/layouts.h"
#include "backends/gpu/row_args.h"

namespace quern::gpu {
namespace {

void record_expansion(Recording& recording, const PackedMatrix& matrix, const WeightKernels& kernels,
                      uint16_t* expanded) {
    if (!matrix.on_host) return recording.add(kernels.expand(matrix, expanded));
    const int32_t together = rows_in_a_fetch(matrix, 32);
    for (int32_t first = 0; first < matrix.rows; first += together) {
        PackedMatrix part = rows_of(matrix, first, std::min(together, matrix.rows - first), false);
        part.data = recording.fetch(part.data, packed_bytes(part.type, part.rows, part.columns, false));
        recording.add(recording.kernels.host_tiles.expand(part, advanced(expanded, int64_t{first} * matrix.columns)));
    }
}

}  // namespace

int32_t rows_in_a_fetch(const PackedMatrix& matrix, int32_t multiple) {
    constexpr uint64_t most_bytes = uint64_t{40} << 20;
    const uint64_t count = most_bytes / packed_bytes(matrix.type, multiple, matrix.columns, false);
    return multiple * static_cast<int32_t>(std::max<uint64_t>(1, count));
}

OutputRows product_sums(Recording& recording, const GemmProduct& product) {
    if (!product.activates()) return product.output;
    const int32_t stride = OutputRows::stride_of(product.channels());
    return {recording.take<std::byte>(uint64_t{2} * product.batch.shape.rows * stride), product.channels(), stride};
}

void finish_product(Recording& recording, const GemmProduct& product, const OutputRows& sums) {
    if (!product.activates()) return;
    recording.add(
        recording.kernels.row_kernel(ActivateArgs{product.batch, sums, product.activation, product.next,
                                                  product.groups.expert_blocks, product.groups.expert_block_count}));
}

void record_expanded_gemm(Recording& recording, const GemmProduct& product, const WeightKernels& kernels,
                          const std::function<Launch(const Gemm&)>& multiply) {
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
