#pragma once

#include "backends/gpu/kernels/tile_gemm.h"

/// The tall GEMM of host tiles on DPAS. Xe2 loads 32 x 32 values from global memory in one instruction, laid out as
/// DPAS's A, so only the decoded weights pass through shared memory. They are the left operand here, which leaves a
/// lane with the sums of one channel.
namespace quern::gpu::kernels {

template <class TileUnit>
struct DirectGemm {
    using Unit = TileUnit;
    static constexpr int block_rows = 256;
    static constexpr int step = 64;
    /// Each thread decodes one run of 32 weights in a step.
    static constexpr int most_threads = gemm_channels * step / 32;
    static constexpr bool needs_many_registers = true;
    static constexpr int warps = most_threads / Unit::lanes;
    static constexpr int row_tiles = 2;
    static constexpr int row_warps = block_rows / 16 / row_tiles;
    static constexpr int channel_tiles = gemm_channels / 16 / (warps / row_warps);

    using Stage = SharedMatrix<Unit, gemm_channels, step, false>;
    static constexpr size_t shared_bytes = 2 * sizeof(Stage);
    using Sums = typename Unit::Sums[channel_tiles][row_tiles];

    PackedGemm gemm;

    /// The mask tells the compiler how small this is. Only then does it put constant offsets into the loads.
    QUERN_DEVICE static int warp() { return same_in_warp(Unit::warp()) & (warps - 1); }
    QUERN_DEVICE static int warp_row() { return warp() % row_warps * 16 * row_tiles; }
    QUERN_DEVICE static int warp_channel() { return warp() / row_warps * 16 * channel_tiles; }

    /// Over 32 columns, with the weights of the warp's first channel at `weights`.
    QUERN_DEVICE static void multiply(Sums& sums, const uint16_t* weights, const typename Unit::Square& input) {
        QUERN_UNROLL
        for (int k = 0; k < 2; ++k) {
            QUERN_UNROLL
            for (int i = 0; i < channel_tiles; ++i) {
                const auto left = Unit::load_left(weights + 16 * (i * Stage::stride + k), Stage::stride);
                QUERN_UNROLL
                for (int j = 0; j < row_tiles; ++j)
                    Unit::template multiply<Half::f16>(sums[i][j], left, input.right(j, k));
            }
        }
    }

    QUERN_DEVICE void accumulate(const GemmBlock& block, Sums& sums, Stage* ring) const {
        const int channel = thread_index() % gemm_channels;
        const int thread_run = warp() * Unit::lanes / gemm_channels;
        const unsigned weight_row = block.first_weight_row + smaller(channel, block.channels - 1);
        PackedMatrix tile = block.matrix;
        tile.data += int64_t{weight_row / host_tiles::tile_rows} * block.tile_bytes;
        const uint16_t* input = gemm.input + int64_t{block.first_row} * gemm.depth;
        const int row = warp_row();
        const int first_channel = warp_channel();
        int run = run_within(block.matrix, block.first_column / 32 + thread_run);
        FetchedRun<1> fetched[1];
        fetch_any_runs(tile, weight_row % host_tiles::tile_rows, run, fetched);

        // The input's first half arrives during decoding, and its second while the first is multiplied. With two
        // stages, a warp may decode while others still multiply, so a step needs only one barrier.
        QUERN_ROLLED
        for (int column = block.first_column; column < block.end_column; column += step) {
            Stage& stage = ring[static_cast<unsigned>(column) / step % 2];
            const int tile_row = Unit::unhoisted_by(weight_row % host_tiles::tile_rows, column);
            tile.type = Unit::unhoisted_by(block.matrix.type, column);
            const auto front = Unit::fetch_square(input, block.rows, gemm.depth, row, column);
            decode_any_runs<typename Unit::Pairs>(tile, tile_row, run, fetched, stage.at(channel, 32 * thread_run),
                                                  Stage::tile_apart);
            // After the barrier, the compiler would move these loads to the end of the turn.
            run = run_within(block.matrix, run + step / 32);
            fetch_any_runs(tile, tile_row, run, fetched);
            sync_shared();
            const auto back = Unit::fetch_square(input, block.rows, gemm.depth, row, column + 32);
            multiply(sums, stage.at(first_channel, 0), front);
            multiply(sums, stage.at(first_channel, 32), back);
        }
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const GemmBlock block = find_gemm_block(gemm, block_rows);
        if (block.rows <= 0) return;
        Sums sums = {};
        accumulate(block, sums, &view<Stage>(shared));

        const int first_row = warp_row();
        const int channel = warp_channel() + Unit::lane();
        QUERN_UNROLL
        for (int j = 0; j < 16 * row_tiles; ++j) {
            if (first_row + j >= block.rows) return;
            const float scale = gemm.row_scales[block.first_row + first_row + j];
            uint16_t* output = block.output + int64_t{first_row + j} * block.output_stride + channel;
            QUERN_UNROLL
            for (int i = 0; i < channel_tiles; ++i) {
                if (channel + 16 * i < block.channels) output[16 * i] = to_bf16(sums[i][j / 16].at[j % 16] * scale);
            }
        }
    }
};

}  // namespace quern::gpu::kernels
