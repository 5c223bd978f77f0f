#include "backends/gpu/recording.h"

namespace quern::gpu {

OutputRows product_sums(Recording& recording, const WideProduct& product) {
    if (!product.is_swiglu()) return product.output;
    const int32_t stride = OutputRows::stride_of(product.channels());
    return {recording.take<std::byte>(uint64_t{2} * product.batch.shape.rows * stride), product.channels(), stride};
}

void finish_product(Recording& recording, const WideProduct& product, const OutputRows& sums) {
    if (product.is_swiglu()) recording.add(swiglu(product.batch, sums, product.next));
}

void record_expanded_product(Recording& recording, const WideProduct& product, const WeightKernels& kernels,
                             const std::function<Launch(const Gemm&)>& multiply) {
    const int32_t depth = product.input.width;
    const int32_t channels = round_up(product.channels(), tile_rows);
    auto* weights = recording.take<uint16_t>(uint64_t{1} * channels * depth);
    uint16_t* next = weights;
    for (const PackedMatrix& matrix : product.matrices) {
        recording.add(kernels.expand(matrix, next));
        recording.launches.back().independent = &matrix != product.matrices.data();
        if (next != nullptr) next += int64_t{matrix.rows} * depth;
    }
    const OutputRows sums = product_sums(recording, product);
    recording.add(multiply({product.input.values, weights, reinterpret_cast<uint16_t*>(sums.values),
                            product.batch.shape.rows, channels, depth, sums.stride}));
    finish_product(recording, product, sums);
}

}  // namespace quern::gpu
