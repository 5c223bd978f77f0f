#pragma once

#include "backends/gpu/kernels/tile_gemm.h"

/// The GEMM of host tiles with `mma`. Its sums leave a multiprocessor too few warps to hide their
/// decoding behind each other's products. So each warp decodes the next step between the products of this one, in a
/// loop of its type, while the input is copied in the background.
namespace quern::gpu::kernels {

/// With fewer `row_tiles` than a warp has, the later rows must be absent.
template <class TileUnit, int block_rows, int row_tiles = TileGemm<TileUnit, block_rows>::row_tiles>
struct InterleavedGemm {
    using Unit = TileUnit;
    using Shape = TileGemm<Unit, block_rows>;
    using Stage = typename Shape::Stage;
    using Sums = typename Shape::Sums;
    static constexpr int most_threads = Shape::most_threads;
    static constexpr int least_blocks = block_rows == 32 ? 4 : block_rows == 64 ? 3 : 2;
    static constexpr int step = Shape::step;
    static constexpr int thread_runs = Shape::thread_runs;
    static constexpr int pass_rows = most_threads / (step / 8);
    static constexpr size_t shared_bytes = 2 * sizeof(Stage);
    static_assert(most_threads == gemm_channels && block_rows <= scaled_input_padding);
    static_assert(row_tiles == Shape::row_tiles || Shape::row_warps == 1);
    static_assert(sizeof(typename Shape::Results) <= shared_bytes);

    PackedGemm gemm;

    /// Calls `between(i, count)` after the products of each of a step's `count` right operands. Operands are loaded one
    /// turn before their use.
    template <class Between>
    QUERN_DEVICE static void multiply(Sums& sums, Stage& stage, Between between) {
        constexpr int tiles = Shape::channel_tiles;
        constexpr int count = step / 16 * tiles;
        typename Unit::Left left[2][row_tiles];
        typename Unit::Right right[2];
        const auto load = [&](int index) {
            const int k = index / tiles;
            right[index % 2] = stage.weights.right(Shape::warp_channel() + index % tiles * 16, 16 * k);
            QUERN_UNROLL
            for (int i = 0; i < (index % tiles == 0 ? row_tiles : 0); ++i)
                left[k % 2][i] = stage.input.left(Shape::warp_row() + 16 * i, 16 * k);
        };
        load(0);
        QUERN_UNROLL
        for (int index = 0; index < count; ++index) {
            if (index + 1 < count) load(index + 1);
            QUERN_UNROLL
            for (int i = 0; i < row_tiles; ++i)
                Unit::template multiply<Half::f16>(sums[i][index % tiles], left[index / tiles % 2][i],
                                                   right[index % 2]);
            between(index, count);
        }
    }

    template <TensorType type>
    QUERN_DEVICE void accumulate(const GemmBlock& block, Sums& sums, Stage* ring) const {
        using Run = TileRun<type, 1>;
        const int channel = thread_index();
        const unsigned weight_row = block.first_weight_row + smaller(channel, block.channels - 1);
        const int tile_row = weight_row % host_tiles::tile_rows;
        PackedMatrix tile = block.matrix;
        tile.data += int64_t{weight_row / host_tiles::tile_rows} * block.tile_bytes;
        const auto run_at = [&](int column, int i) { return run_within(tile, column / 32 + i); };
        FetchedRun<1> fetched[thread_runs];
        const auto store = [&](const Run& weights, int quad, Stage& stage) {
            view<Words<4>>(stage.weights.at(channel, 8 * quad)) = to_halves<type>(weights, quad % 4 * 8);
        };

        const int line = thread_index() / (step / 8);
        const int thread_depth = thread_index() % (step / 8) * 8;
        // Background copies would all queue for a repeated last row, so they read on into the input's padding.
        const uint16_t* input = gemm.input + int64_t{block.first_row + line} * gemm.depth;
        const auto copy_input = [&](int column, int pass, Stage& stage) {
            const bool present = column + thread_depth < block.end_column;
            copy_async(stage.input.at(pass * pass_rows + line, thread_depth),
                       input + (present ? column + thread_depth : 0) + int64_t{pass * pass_rows} * gemm.depth, present);
        };

        // A warp's weights are one stretch of memory, so its lanes can ask for those of a later step.
        constexpr int steps_ahead = 5;
        const int step_bytes = block.tile_bytes / ceil_div(gemm.depth, step);
        const auto request = [&](int column) {
            QUERN_UNROLL
            for (int first = 0; first < (is_float_type(type) ? 2 : 1) * warp_lanes; first += warp_lanes) {
                const int offset = 128 * (first + lane_index());
                if (column < block.end_column && offset < step_bytes)
                    prefetch(tile.data + (column / step * step_bytes + offset));
            }
        };

        QUERN_UNROLL
        for (int i = 0; i < thread_runs; ++i) Run::fetch(tile, tile_row, run_at(block.first_column, i), fetched[i]);
        QUERN_UNROLL
        for (int pass = 0; pass < block_rows / pass_rows; ++pass) copy_input(block.first_column, pass, ring[0]);
        commit_copies();
        QUERN_ROLLED
        for (int distance = 1; distance < steps_ahead; ++distance) request(block.first_column + distance * step);
        QUERN_UNROLL
        for (int i = 0; i < thread_runs; ++i) {
            const Run weights(tile, fetched[i], tile_row, run_at(block.first_column, i));
            Run::fetch(tile, tile_row, run_at(block.first_column + step, i), fetched[i]);
            QUERN_UNROLL
            for (int quad = 0; quad < 4; ++quad) store(weights, 4 * i + quad, ring[0]);
        }

        // The last turn decodes a step that it does not use, since a branch would keep the two kinds of work apart.
        QUERN_ROLLED
        for (int column = block.first_column, current = 0; column < block.end_column; column += step, current ^= 1) {
            Stage& next = ring[current ^ 1];
            await_copies<0>();
            sync_shared();
            Run weights(tile, fetched[0], tile_row, run_at(column + step, 0));
            multiply(sums, ring[current], [&](int index, int count) {
                constexpr int passes = block_rows / pass_rows;
                QUERN_UNROLL
                for (int pass = 2 * index; pass < smaller(2 * index + 2, passes); ++pass)
                    copy_input(column + step, pass, next);
                if (index == passes / 2 - 1) commit_copies();
                if (index == count - 1) request(column + steps_ahead * step);
                const int turns = count / (4 * thread_runs);
                if (index % turns != 0) return;
                const int quad = index / turns;
                const int i = quad / 4;
                if (quad % 4 == 0 && i > 0) weights = Run(tile, fetched[i], tile_row, run_at(column + step, i));
                if (quad % 4 == 3) Run::fetch(tile, tile_row, run_at(column + 2 * step, i), fetched[i]);
                store(weights, quad, next);
            });
        }
        await_copies<0>();
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const GemmBlock block = find_gemm_block(gemm, block_rows);
        if (block.rows <= 0) return;
        Sums sums = {};
        with_type(block.matrix.type,
                  [&](auto tag) { accumulate<decltype(tag)::type>(block, sums, &view<Stage>(shared)); });
        Shape::store(gemm, block, sums, shared);
    }
};

}  // namespace quern::gpu::kernels
