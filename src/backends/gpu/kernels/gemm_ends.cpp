// What comes before and after the GEMMs that decode their weights.

#include "backends/gpu/kernels/gemm_block.h"

namespace quern::gpu {
namespace kernels {

struct ScaleRows {
    static constexpr int most_threads = 512;

    const BatchCounts* counts;
    InputRows input;
    uint16_t* scaled;
    float* scales;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= counts->rows) return;
        const int64_t first = int64_t{row} * input.width;
        const auto run_at = [&](int column) { return widen_bf16<8>(view<Words<4>>(input.values + first + column)); };
        float largest = 0;
        QUERN_UNROLL_BY(5)
        for (int column = 8 * thread_index(); column < input.width; column += 8 * block_threads()) {
            const Floats<8> values = run_at(column);
            QUERN_UNROLL
            for (const float value : values.at) largest = math::fmax(largest, math::fabs(value));
        }
        // It leaves the largest value below 2^15.
        const int exponent = static_cast<int>(as_bits(max_block(largest, &view<float>(shared))) >> 23) - 127 - 14;
        const int bounded = smaller(larger(exponent, -100), 113);
        QUERN_UNROLL_BY(5)
        for (int column = 8 * thread_index(); column < input.width; column += 8 * block_threads()) {
            Floats<8> values = run_at(column);
            QUERN_UNROLL
            for (float& value : values.at) value *= as_float((127 - bounded) << 23);
            view<Words<4>>(scaled + first + column) = narrow<Half::f16>(in_gemm_order(values));
        }
        if (thread_index() == 0) scales[row] = as_float((127 + bounded) << 23);
    }
};

struct AddSplits {
    static constexpr int threads = 128;

    Batch batch;
    const uint16_t* parts;
    int splits;
    OutputRows sums;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int column = 8 * (block_y() * threads + thread_index());
        if (block_x() >= batch.counts->rows || column >= sums.stride) return;
        const int64_t place = int64_t{block_x()} * sums.stride + column;
        Floats<8> sum{};
        QUERN_UNROLL_BY(8)
        for (int split = 0; split < splits; ++split) {
            const Floats<8> part =
                widen_bf16<8>(view<Words<4>>(parts + int64_t{split} * batch.shape.rows * sums.stride + place));
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) sum.at[i] += part.at[i];
        }
        view<Words<4>>(sums.values + 2 * place) = narrow<Half::bf16>(sum);
    }
};

}  // namespace kernels

Launch scale_rows(const Batch& batch, const InputRows& input, uint16_t* scaled, float* scales) {
    const int threads = scale_rows_threads(input.width);
    Launch result = launch("scale_rows", kernels::ScaleRows{batch.counts, input, scaled, scales}, {batch.shape.rows},
                           threads, threads / warp_lanes * sizeof(float));
    result.bytes = 4.0 * batch.shape.rows * input.width;
    return result;
}

Launch add_splits(const Batch& batch, const uint16_t* parts, int32_t splits, const OutputRows& sums) {
    using Kernel = kernels::AddSplits;
    return launch("add_splits", Kernel{batch, parts, splits, sums},
                  {batch.shape.rows, ceil_div(sums.stride / 8, Kernel::threads)}, Kernel::threads);
}

}  // namespace quern::gpu
