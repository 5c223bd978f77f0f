#pragma once

#include "backends/gpu/kernels.h"

/// The GEMM that decodes its weights as it goes, as the host sees it. Each block of threads makes `gemm_channels`
/// channels of one matrix for some rows.
namespace quern::gpu {

inline constexpr int32_t gemm_channels = 128;
inline constexpr int32_t least_gemm_rows = 16;
inline constexpr int32_t tallest_panel_gemm_block = 64;
/// The rows past its last that a block may read of an input that `scale_rows` made. Their results are dropped.
inline constexpr int32_t scaled_input_padding = 128;
/// The depth is split at multiples of this.
inline constexpr int32_t gemm_split_columns = 256;
/// Blocks that run together cover this many blocks of rows, so that both operands stay in the last cache.
inline constexpr int32_t gemm_band = 8;
/// The GEMM's tile shape whose blocks take 256 rows of a long prompt, where the others take 128.
inline constexpr int32_t tall_gemm_shape = 1;

/// One of a product's matrices. In a grouped product it has the rows of one expert, and the others lie below it.
struct GemmMatrix {
    PackedMatrix weights;
    int32_t first_block = INT32_MAX;  ///< among the blocks of channels; an absent matrix has none
    int32_t first_channel = 0;        ///< in the output
    int32_t tile_bytes = 0;           ///< of a tile in its layout, over the whole depth
};

/// Neighbouring channels whose depth is cut alike. Where blocks would be too few to fill the device, each takes only
/// `split_columns` of the depth, and `add_splits` adds their parts.
struct GemmRange {
    int32_t first_channel = 0;
    int32_t splits = 1;
    int32_t split_columns = 0;
    int32_t stride = 0;
    uint16_t* sums = nullptr;  ///< [splits][most_rows][stride]; for one split, the output
};

/// output[m][n] = input[m] . weights[n], in bf16, with the matrices side by side.
struct PackedGemm {
    const BatchCounts* counts = nullptr;
    int32_t most_rows = 0;
    /// bf16 for panels. For host tiles it is what `scale_rows` made, with `row_scales`.
    const uint16_t* input = nullptr;
    const float* row_scales = nullptr;
    int32_t depth = 0;
    GemmMatrix matrices[op::max_joined_matrices];
    int32_t channel_blocks = 0;
    /// A power of two from `gemm_block_rows`.
    int32_t block_rows = 0;
    GemmRange body;
    /// The last `tail_blocks` blocks of channels are cut more finely, so that no multiprocessor works on long after the
    /// others. They are those that would start another wave, and those of floats.
    GemmRange tail;
    int32_t tail_blocks = 0;
    Groups groups;

    constexpr bool grouped() const { return groups.experts > 0; }
    constexpr int32_t body_blocks() const { return channel_blocks - tail_blocks; }
    constexpr bool is_split() const { return body.splits > 1 || tail_blocks > 0; }
    constexpr const char* name() const { return grouped() ? "experts_gemm" : "gemm"; }

    /// For a kernel with `rows` in a block: x is the block within a band, y the channels and split, and z the band.
    constexpr Grid grid(int32_t rows) const {
        if (grouped()) return {channel_blocks, groups.expert_block_count};
        const int32_t row_blocks = ceil_div(most_rows, rows);
        return {std::min(row_blocks, gemm_band), body_blocks() * body.splits + tail_blocks * tail.splits,
                ceil_div(row_blocks, gemm_band)};
    }
};

/// Adds the parts of a split PackedGemm into its output.
struct AddSplitsArgs {
    const BatchCounts* counts = nullptr;
    int32_t most_rows = 0;
    GemmRange body;
    GemmRange tail;  ///< if there is none, it starts at the output's stride
    uint16_t* output = nullptr;

    static constexpr int32_t threads = 128;

    constexpr int32_t first_channel() const { return body.splits > 1 ? 0 : tail.first_channel; }
    /// A thread takes eight channels.
    constexpr Grid grid() const { return {most_rows, ceil_div((body.stride - first_channel()) / 8, threads)}; }
};

constexpr int32_t scale_rows_threads(int32_t width) {
    return width <= 1024 ? 64 : width <= 8192 ? 256 : 512;
}

}  // namespace quern::gpu
