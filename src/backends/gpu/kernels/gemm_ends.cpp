// What comes before and after the GEMMs that decode their weights.

#include "backends/gpu/kernels/gemm_block.h"
#include "backends/gpu/kernels/norms.h"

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

struct AddSplits : AddSplitsArgs {
    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int channel = first_channel() + 8 * (block_y() * threads + thread_index());
        if (block_x() >= counts->rows || channel >= body.stride) return;
        GemmRange range = body;
        if (channel >= tail.first_channel) range = tail;
        const uint16_t* first = range.sums + int64_t{block_x()} * range.stride + (channel - range.first_channel);
        view<Words<4>>(output + int64_t{block_x()} * body.stride + channel) =
            narrow<Half::bf16>(sum_of_parts(first, range.splits, most_rows * range.stride));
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

Launch add_splits(const AddSplitsArgs& args) {
    return launch("add_splits", kernels::AddSplits{args}, args.grid(), args.threads);
}

}  // namespace quern::gpu
