// The kernel that only the vision encoder needs.

#include "backends/gpu/kernels/norms.h"

namespace quern::gpu {
namespace kernels {

struct LayerNorm {
    Batch batch;
    float* residual;
    const float* shift;
    RmsNorm norm;
    const float* bias;
    InputRows output;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        const int width = output.width;
        float* stream_row = residual + int64_t{row} * width;
        float total = 0;
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            Floats<8> values = view<Floats<8>>(stream_row + column);
            if (shift != nullptr) view<Floats<8>>(stream_row + column) = values = plus(values, shift + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) total += values.at[i];
        }
        if (norm.weight == nullptr) return;
        const float mean = sum_block(total, &view<float>(shared)) / static_cast<float>(width);
        const auto values_at = normed(width, norm, shared, [&](int column) {
            Floats<8> values = view<Floats<8>>(stream_row + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] -= mean;
            return values;
        });
        store_row(output, row, 0, width, [&](int column) { return plus(values_at(column), bias + column); });
    }
};

}  // namespace kernels

Launch layer_norm(const Batch& batch, float* residual, const float* shift, const RmsNorm& norm, const float* bias,
                  const InputRows& output) {
    return launch("layer_norm", kernels::LayerNorm{batch, residual, shift, norm, bias, output}, {batch.shape.rows},
                  kernels::row_threads, 4 * warp_lanes);
}

}  // namespace quern::gpu
