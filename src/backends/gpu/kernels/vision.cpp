// The kernels that only the vision encoder needs.

#include "backends/gpu/kernels/norms.h"

namespace quern::gpu {
namespace kernels {

QUERN_DEVICE Floats<8> plus(Floats<8> values, const float* added) {
    const Floats<8> own = view<Floats<8>>(added);
    QUERN_UNROLL
    for (int i = 0; i < 8; ++i) values.at[i] += own.at[i];
    return values;
}

struct LayerNorm {
    Batch batch;
    float* residual;
    const float* shift;
    Norm norm;
    const float* bias;
    InputRows output;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        const int width = output.width;
        float* own = residual + int64_t{row} * width;
        float total = 0;
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            Floats<8> values = view<Floats<8>>(own + column);
            if (shift != nullptr) view<Floats<8>>(own + column) = values = plus(values, shift + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) total += values.at[i];
        }
        if (norm.weight == nullptr) return;
        const float mean = sum_block(total, &view<float>(shared)) / static_cast<float>(width);
        const auto values_at = normed(width, norm, shared, [&](int column) {
            Floats<8> values = view<Floats<8>>(own + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] -= mean;
            return values;
        });
        store_row(output, row, 0, width, [&](int column) { return plus(values_at(column), bias + column); });
    }
};

/// Abramowitz and Stegun's formula 26.2.17, which errs by less than 1e-7.
QUERN_DEVICE float normal_distribution(float x) {
    const float t = divide_fast(1, 1 + 0.2316419F * math::fabs(x));
    const float tail = 0.39894228F * exp_fast(-0.5F * x * x) * t *
                       (0.31938153F + t * (-0.35656378F + t * (1.78147794F + t * (-1.82125598F + t * 1.33027443F))));
    return x < 0 ? tail : 1 - tail;
}

struct Gelu {
    Batch batch;
    OutputRows products;
    const float* bias;
    bool exact;
    InputRows output;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        store_row(output, row, 0, output.width, [&](int column) {
            Floats<8> values = plus(load_values<8>(products, row, column), bias + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) {
                const float x = values.at[i];
                values.at[i] *= exact ? normal_distribution(x) : sigmoid(1.59576912F * (x + 0.044715F * x * x * x));
            }
            return values;
        });
    }
};

}  // namespace kernels

Launch layer_norm(const Batch& batch, float* residual, const float* shift, const Norm& norm, const float* bias,
                  const InputRows& output) {
    return launch("layer_norm", kernels::LayerNorm{batch, residual, shift, norm, bias, output}, {batch.shape.rows},
                  kernels::row_threads, 4 * warp_lanes);
}

Launch gelu(const Batch& batch, const OutputRows& products, const float* bias, bool exact, const InputRows& output) {
    return launch("gelu", kernels::Gelu{batch, products, bias, exact, output}, {batch.shape.rows},
                  kernels::row_threads);
}

}  // namespace quern::gpu
