#include "backends/gpu/gemm_splits.h"

#include <algorithm>

#include "backends/gpu/recording.h"

namespace quern::gpu {
namespace {

constexpr int32_t most_splits = 16;
// Costs are times, measured in the columns of depth that a block multiplies meanwhile.
/// Starting and ending a block.
constexpr int32_t block_cost = 256;
/// Adding a block's part, if it is a split.
constexpr int32_t part_cost = 64;
/// The launch that adds the parts, if blocks ran one to a multiprocessor.
constexpr int32_t adding_cost = 768;
/// Floats are many times the bytes, and a block waits for each load of them.
constexpr int32_t float_slowness = 4;

void split_range(GemmRange& range, int32_t depth, int32_t splits) {
    range.split_columns = round_up(ceil_div(depth, splits), gemm_split_columns);
    range.splits = ceil_div(depth, range.split_columns);
}

uint64_t part_values(const GemmRange& range, int32_t rows) {
    return range.splits > 1 ? uint64_t{1} * range.splits * rows * range.stride : 0;
}

/// The first of the last blocks whose weights are floats, if others are not.
int32_t first_float_block(const PackedGemm& gemm) {
    int32_t first = gemm.channel_blocks;
    for (int32_t i = op::max_joined_matrices - 1; i >= 0; --i) {
        const GemmMatrix& matrix = gemm.matrices[i];
        if (matrix.weights.rows == 0) continue;
        if (!is_float_type(matrix.weights.type)) return first;
        first = matrix.first_block;
    }
    return gemm.channel_blocks;
}

int32_t first_channel_of(const PackedGemm& gemm, int32_t block) {
    const GemmMatrix* matrix = gemm.matrices;
    for (const GemmMatrix& other : gemm.matrices) matrix = other.first_block <= block ? &other : matrix;
    return matrix->first_channel + (block - matrix->first_block) * gemm_channels;
}

/// Blocks run in waves of `slots`. Those of the tail first take the slots that the body's last wave leaves free.
int64_t estimated_cost(const PackedGemm& gemm, int32_t slots, int32_t resident, bool ends_in_floats) {
    const int64_t row_blocks = ceil_div(gemm.most_rows, gemm.block_rows);
    const auto cost_of = [](const GemmRange& range, int32_t slowness) -> int64_t {
        return slowness * range.split_columns + block_cost + (range.splits > 1 ? part_cost : 0);
    };
    const int64_t body_blocks = row_blocks * gemm.body_blocks() * gemm.body.splits;
    const int64_t waves = ceil_div<int64_t>(body_blocks, slots);
    const int64_t body_cost = waves * cost_of(gemm.body, 1);
    const int64_t adding = gemm.is_split() ? adding_cost / resident : 0;
    if (gemm.tail_blocks == 0)
        return adding + body_cost + (ends_in_floats ? (float_slowness - 1) * gemm.body.split_columns : 0);
    const int64_t tail_cost = cost_of(gemm.tail, ends_in_floats ? float_slowness : 1);
    const int64_t absorbed = (waves * slots - body_blocks) * (cost_of(gemm.body, 1) / tail_cost);
    const int64_t left = std::max<int64_t>(0, row_blocks * gemm.tail_blocks * gemm.tail.splits - absorbed);
    return adding + body_cost + ceil_div<int64_t>(left, slots) * tail_cost;
}

}  // namespace

uint64_t split_capacity(int32_t rows, int32_t stride, const DeviceTraits& traits) {
    return std::min(uint64_t{most_splits} * rows * stride, uint64_t{6} * traits.multiprocessors * 128 * gemm_channels);
}

PackedGemm with_splits(const PackedGemm& whole, uint16_t* parts, const DeviceTraits& traits, int32_t resident) {
    const int32_t slots = resident * traits.multiprocessors;
    const int32_t rows = whole.most_rows;
    const int32_t row_blocks = ceil_div(rows, whole.block_rows);
    const uint64_t capacity = split_capacity(rows, whole.body.stride, traits);
    const int32_t first_float = first_float_block(whole);
    PackedGemm best = whole;
    int64_t least_cost = INT64_MAX;
    const auto consider = [&](const PackedGemm& gemm) {
        const int64_t cost = estimated_cost(gemm, slots, resident, first_float < whole.channel_blocks);
        if (cost >= least_cost || part_values(gemm.body, rows) + part_values(gemm.tail, rows) > capacity) return;
        least_cost = cost;
        best = gemm;
    };
    for (int32_t splits = 1; splits <= most_splits; ++splits) {
        PackedGemm gemm = whole;
        split_range(gemm.body, gemm.depth, splits);
        consider(gemm);
        // Each band of rows would have its own tail.
        if (row_blocks > gemm_band) continue;
        const int32_t column_blocks = row_blocks * gemm.body.splits;
        const int32_t in_full_waves = gemm.channel_blocks * column_blocks / slots * slots / column_blocks;
        for (const int32_t first : {first_float, std::min(in_full_waves, first_float)}) {
            const int32_t channel = first_channel_of(gemm, first);
            // The parts are added eight channels at a time.
            if (first == 0 || first == gemm.channel_blocks || channel % 8 != 0) continue;
            gemm.tail_blocks = gemm.channel_blocks - first;
            gemm.tail = {.first_channel = channel, .stride = whole.body.stride - channel};
            for (int32_t finer = splits + 1; finer <= most_splits; ++finer) {
                split_range(gemm.tail, gemm.depth, finer);
                if (gemm.tail.splits > gemm.body.splits) consider(gemm);
            }
        }
    }
    if (best.body.splits > 1) best.body.sums = parts;
    best.tail.sums = advanced(parts, static_cast<int64_t>(part_values(best.body, rows)));
    return best;
}

}  // namespace quern::gpu
