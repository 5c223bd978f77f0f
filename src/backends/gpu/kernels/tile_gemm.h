#pragma once

#include "backends/gpu/kernels/half_weights.h"
#include "backends/gpu/kernels/tiles.h"

/// The GEMM of host tiles. For each step of 64 columns, a block decodes its weights into shared memory as f16, beside
/// the input's rows, and multiplies the two. Meanwhile the next step is on its way. Only fetching and decoding know the
/// type, so one loop serves them all.
namespace quern::gpu::kernels {

/// Past the depth's end the last run is repeated, and meets zeros. The mask tells the compiler how small the
/// result is, which shortens the arithmetic on it.
QUERN_DEVICE int run_within(const PackedMatrix& matrix, int run) {
    return smaller(run, matrix.columns / 32 - 1) & 0xfffff;
}

template <int count>
QUERN_DEVICE void fetch_any_runs(const PackedMatrix& matrix, int row, int first, FetchedRun<1> (&fetched)[count]) {
    with_type(matrix.type, [&](auto tag) {
        QUERN_UNROLL
        for (int i = 0; i < count; ++i)
            TileRun<decltype(tag)::type, 1>::fetch(matrix, row, i == 0 ? first : run_within(matrix, first + i),
                                                   fetched[i]);
    });
}

/// Every 16 columns go `tile_apart` values after the 16 before them.
template <class Pairs, int count>
QUERN_DEVICE void decode_any_runs(const PackedMatrix& matrix, int row, int first, const FetchedRun<1> (&fetched)[count],
                                  uint16_t* halves, int tile_apart) {
    with_type(matrix.type, [&](auto tag) {
        constexpr TensorType type = decltype(tag)::type;
        const auto decode = [&](int i) {
            const TileRun<type, 1> weights(matrix, fetched[i], row, i == 0 ? first : run_within(matrix, first + i));
            QUERN_UNROLL
            for (int j = 0; j < 4; ++j)
                view<Words<4>>(halves + (2 * i + j / 2) * tile_apart + j % 2 * 8) =
                    to_halves<type, Pairs>(weights, 8 * j);
        };
        // Floats would take too many registers at once. Clang 19 crashes if one pragma's count depends on the type.
        if constexpr (is_float_type(type)) {
            QUERN_ROLLED
            for (int i = 0; i < count; ++i) decode(i);
        } else {
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) decode(i);
        }
    });
}

template <class TileUnit, int block_rows>
struct TileGemm {
    using Unit = TileUnit;
    /// NVIDIA's warps have the registers for twice the others' sums.
    static constexpr int most_threads = Unit::kind == MatrixUnit::mma ? 128 : 256;
    static constexpr bool needs_many_registers = Unit::kind != MatrixUnit::none;
    static constexpr int least_blocks = block_rows <= 32 ? 4 : 2;
    static constexpr int step = 64;
    static constexpr int thread_runs = gemm_channels * step / 32 / most_threads;

    // Each warp's sums are about square, since that takes the fewest loads.
    static constexpr int row_warps = block_rows >= 8 * Unit::lanes             ? 4
                                     : block_rows <= 32 && most_threads == 128 ? 1
                                                                               : 2;
    static constexpr int row_tiles = block_rows / 16 / row_warps;
    static constexpr int channel_tiles = gemm_channels / 16 / (most_threads / Unit::lanes / row_warps);

    /// One step of one operand.
    template <int rows>
    using Operand = SharedMatrix<Unit, rows, step>;
    struct Stage {
        SharedMatrix<Unit, block_rows, step, false> input;
        Operand<gemm_channels> weights;
    };
    using Results = GemmResults<std::min(block_rows, 64), most_threads>;
    static constexpr size_t shared_bytes = std::max(sizeof(Stage), sizeof(Results));
    using Sums = typename Unit::Sums[row_tiles][channel_tiles];

    PackedGemm gemm;

    QUERN_DEVICE static int warp_row() { return Unit::warp() % row_warps * 16 * row_tiles; }
    QUERN_DEVICE static int warp_channel() { return Unit::warp() / row_warps * 16 * channel_tiles; }

    QUERN_DEVICE static void multiply(Sums& sums, Stage& stage) {
        QUERN_UNROLL_BY(Unit::kind == MatrixUnit::none ? 1 : 4)
        for (int k = 0; k < step; k += 16) {
            typename Unit::Left left[row_tiles];
            QUERN_UNROLL
            for (int i = 0; i < row_tiles; ++i) left[i] = stage.input.left(warp_row() + 16 * i, k);
            QUERN_UNROLL
            for (int j = 0; j < channel_tiles; ++j) {
                const auto right = stage.weights.right(warp_channel() + 16 * j, k);
                QUERN_UNROLL
                for (int i = 0; i < row_tiles; ++i) {
                    if constexpr (Unit::kind == MatrixUnit::none) {
                        Unit::template multiply_inline<Half::f16>(sums[i][j], left[i], right);
                    } else {
                        Unit::template multiply<Half::f16>(sums[i][j], left[i], right);
                    }
                }
            }
            end_scheduling_group();
        }
    }

    QUERN_DEVICE void accumulate(const GemmBlock& block, Sums& sums, Stage& stage) const {
        const int channel = thread_index() % gemm_channels;
        const unsigned weight_row = block.first_weight_row + smaller(channel, block.channels - 1);
        // From its tile's start, a run's place takes only 32 bits to work out.
        PackedMatrix tile = block.matrix;
        tile.data += int64_t{weight_row / host_tiles::tile_rows} * block.tile_bytes;
        const int thread_run = thread_index() / gemm_channels * thread_runs;
        constexpr int pass_rows = most_threads / (step / 8);
        constexpr int passes = block_rows / pass_rows;
        const int line = thread_index() / (step / 8);
        const int thread_depth = thread_index() % (step / 8) * 8;
        const InputCopier<pass_rows> copier(gemm, block, block.rows, line);

        // A warp's weights are one stretch of memory, so its lanes can ask for those of a later step whatever the type.
        constexpr int steps_ahead = 4;
        const int step_bytes = block.tile_bytes / ceil_div(gemm.depth, step);
        const std::byte* later =
            tile.data + (block.first_column / step + steps_ahead) * step_bytes + 128 * lane_index();
        const int last_prefetch = 128 * lane_index() < step_bytes ? block.end_column - (steps_ahead + 1) * step : -1;

        // Each turn brings one step and multiplies the step before it.
        QUERN_ROLLED
        for (int column = block.first_column;; column += step) {
            const bool more = column < block.end_column;
            const unsigned fetched_column = more ? column : column - step;
            const int run = run_within(block.matrix, fetched_column / 32 + thread_run);
            const int tile_row = Unit::unhoisted_by(weight_row % host_tiles::tile_rows, column);
            tile.type = Unit::unhoisted_by(block.matrix.type, column);
            FetchedRun<1> fetched[thread_runs];
            Words<4> waiting[passes];
            // The last turn fetches its step again. A branch would cost more.
            fetch_any_runs(tile, tile_row, run, fetched);
            if (column <= last_prefetch) prefetch(later);
            later += step_bytes;
            QUERN_UNROLL
            for (int i = 0; i < passes; ++i) waiting[i] = load_words(copier.source(i, thread_depth, fetched_column));
            if (column > block.first_column) multiply(sums, stage);
            if (!more) return;
            sync_shared();
            uint16_t* first = stage.input.at(line, thread_depth) + 8 * Unit::unhoisted_by(0U, column);
            constexpr int pass_apart = pass_rows * decltype(stage.input)::stride;
            QUERN_UNROLL
            for (int i = 0; i < passes; ++i) store_words(first + i * pass_apart, waiting[i]);
            // The depth may end in the middle of a step.
            if (column + step > gemm.depth) {
                QUERN_ROLLED
                for (int i = 0; i < (thread_depth < step / 2 ? 0 : passes); ++i)
                    store_words(first + i * pass_apart, {});
            }
            decode_any_runs<typename Unit::Pairs>(tile, tile_row, run, fetched,
                                                  stage.weights.at(channel, 32 * thread_run),
                                                  Operand<gemm_channels>::tile_apart);
            sync_shared();
        }
    }

    QUERN_DEVICE static void store(const PackedGemm& gemm, const GemmBlock& block, const Sums& sums,
                                   std::byte* shared) {
        auto& results = view<Results>(shared);
        constexpr int band = std::min(block_rows, 64);
        QUERN_ROLLED
        for (int first = 0; first < block.rows; first += band) {
            sync_block();
            QUERN_UNROLL
            for (int i = 0; i < row_tiles * Unit::sides; ++i) {
                const int row = warp_row() + i / Unit::sides * 16 + Unit::side_row(i % Unit::sides);
                if (warp_row() / band * band != first) continue;
                const float scale = gemm.row_scales[block.first_row + smaller(row, block.rows - 1)];
                QUERN_UNROLL
                for (int j = 0; j < channel_tiles * Unit::values; j += 2) {
                    const int k = j % Unit::values;
                    const auto& tile_sums = sums[i / Unit::sides][j / Unit::values].at;
                    if (Unit::side(k) != i % Unit::sides) continue;
                    view<uint32_t>(
                        &results.values[row - first][warp_channel() + j / Unit::values * 16 + Unit::column(k)]) =
                        pack_bf16(tile_sums[k] * scale, tile_sums[k + 1] * scale);
                }
            }
            results.store(block, first);
        }
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const GemmBlock block = find_gemm_block(gemm, block_rows);
        if (block.rows <= 0) return;
        Sums sums = {};
        accumulate(block, sums, view<Stage>(shared));
        store(gemm, block, sums, shared);
    }
};

}  // namespace quern::gpu::kernels
