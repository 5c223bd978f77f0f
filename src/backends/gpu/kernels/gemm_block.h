#pragma once

#include "backends/gpu/kernels/common.h"
#include "backends/gpu/packed_gemm.h"

/// What the GEMMs of both layouts of weights share: which part of the product a block makes, and how it stores it.
namespace quern::gpu::kernels {

/// The order in which scale_rows leaves eight columns.
QUERN_DEVICE Floats<8> in_gemm_order(const Floats<8>& values) {
    const float* at = values.at;
    return {{at[0], at[2], at[1], at[3], at[4], at[6], at[5], at[7]}};
}

struct GemmBlock {
    PackedMatrix matrix;
    int tile_bytes;
    int first_weight_row;
    int channels;
    int first_row;
    int rows;  ///< none if the block has nothing to do
    int first_column;
    int end_column;
    uint16_t* output;  ///< of its first row and channel
    int output_stride;
};

/// The inverse of PackedGemm::grid.
QUERN_DEVICE GemmBlock find_gemm_block(const PackedGemm& gemm, int block_rows) {
    GemmBlock block{};
    int expert = 0;
    int split = 0;
    int index = block_x();
    GemmRange range = gemm.body;
    if (gemm.grouped()) {
        const ExpertBlock expert_block = gemm.groups.expert_blocks[block_y()];
        expert = expert_block.expert - gemm.groups.first_expert;
        block.first_row = expert_block.first_row;
        block.rows = expert >= 0 && expert < gemm.groups.experts ? expert_block.rows : 0;
    } else {
        const int in_tail = block_y() - gemm.body_blocks() * gemm.body.splits;
        if (in_tail >= 0) range = gemm.tail;
        const int blocks = in_tail >= 0 ? gemm.tail_blocks : gemm.body_blocks();
        const int in_range = in_tail >= 0 ? in_tail : block_y();
        split = in_range / blocks;
        index = in_range % blocks + (in_tail >= 0 ? gemm.body_blocks() : 0);
        block.first_row = (block_z() * gemm_band + block_x()) * block_rows;
        block.rows = smaller(gemm.counts->rows - block.first_row, block_rows);
    }
    GemmMatrix selected = gemm.matrices[0];
    // Constant indices keep the arguments out of private memory.
    QUERN_UNROLL
    for (int i = 1; i < op::max_joined_matrices; ++i) {
        if (index >= gemm.matrices[i].first_block) selected = gemm.matrices[i];
    }
    const int first_channel = (index - selected.first_block) * gemm_channels;
    block.matrix = selected.weights;
    block.tile_bytes = selected.tile_bytes;
    block.first_weight_row = expert * selected.weights.rows + first_channel;
    block.channels = smaller(selected.weights.rows - first_channel, gemm_channels);
    block.first_column = split * range.split_columns;
    block.end_column = smaller(block.first_column + range.split_columns, gemm.depth);
    block.output = range.sums + int64_t{split * gemm.most_rows + block.first_row} * range.stride +
                   (selected.first_channel + first_channel - range.first_channel);
    block.output_stride = range.stride;
    return block;
}

/// A thread's share of copying a block's first `rows` of the input: every `pass_rows`-th from `line`. The source of an
/// absent row is the last one.
template <int pass_rows>
class InputCopier {
public:
    QUERN_DEVICE InputCopier(const PackedGemm& gemm, const GemmBlock& block, int rows, int line)
        : input_(&view<std::byte>(gemm.input + int64_t{block.first_row} * gemm.depth)),
          row_bytes_(2 * gemm.depth),
          first_(line * row_bytes_),
          last_((rows - 1) * row_bytes_) {}

    /// At the sum of the two columns, of which the second is the same for all threads. One base and an unsigned offset
    /// need the fewest registers.
    QUERN_DEVICE const std::byte* source(int pass, int column, unsigned block_column = 0) const {
        return input_ + 2 * block_column + (smaller(first_ + pass * pass_rows * row_bytes_, last_) + 2U * column);
    }

private:
    const std::byte* input_;
    uint32_t row_bytes_;
    uint32_t first_;
    uint32_t last_;
};

/// A lane's sums are scattered, so they turn through shared memory to be written in whole runs.
template <int rows, int threads>
struct GemmResults {
    alignas(16) uint16_t values[rows][gemm_channels + 8];

    /// Writes them as the block's rows from `first`. All threads call it, once they have filled in their values.
    QUERN_DEVICE void store(const GemmBlock& block, int first) const {
        constexpr int runs = gemm_channels / 8;
        const int channel = thread_index() % runs * 8;
        const bool whole = channel + 8 <= block.channels && reinterpret_cast<uintptr_t>(block.output) % 16 == 0;
        sync_block();
        QUERN_ROLLED
        for (int row = thread_index() / runs; row < smaller(rows, block.rows - first); row += threads / runs) {
            uint16_t* output = block.output + int64_t{first + row} * block.output_stride + channel;
            if (whole) view<Words<4>>(output) = view<Words<4>>(&values[row][channel]);
            QUERN_ROLLED
            for (int i = 0; !whole && i < smaller(8, block.channels - channel); ++i)
                output[i] = values[row][channel + i];
        }
    }
};

}  // namespace quern::gpu::kernels
