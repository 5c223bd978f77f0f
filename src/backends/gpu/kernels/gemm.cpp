// The shared wide product.

#include "backends/gpu/kernels/tiles.h"

namespace quern::gpu {
namespace kernels {

/// In tiles for each warp, and in warps for each block.
struct GemmShape {
    int row_tiles;
    int channel_tiles;
    int row_warps;
    int channel_warps;
};

template <class Unit>
constexpr GemmShape gemm_shape(int candidate) {
    if (Unit::kind == MatrixUnit::none) return {2, Unit::lanes / 16, 4, 64 / Unit::lanes};
    if (Unit::kind == MatrixUnit::dpas) return {candidate == 0 ? 4 : 2, 2, 4, 4};
    if (Unit::kind == MatrixUnit::mma) return {4, 4, 2, candidate == 0 ? 4 : 2};
    return candidate == 0 ? GemmShape{4, 2, 2, 4} : GemmShape{4, 4, 2, 2};
}

template <class TileUnit, int candidate>
struct GemmKernel {
    using Unit = TileUnit;
    static constexpr GemmShape shape = gemm_shape<Unit>(candidate);
    static constexpr int most_threads = shape.row_warps * shape.channel_warps * Unit::lanes;
    static constexpr int block_rows = 16 * shape.row_tiles * shape.row_warps;
    static constexpr int block_channels = 16 * shape.channel_tiles * shape.channel_warps;
    static constexpr bool needs_many_registers = Unit::kind != MatrixUnit::none;
    static constexpr int step = 32;
    /// Only NVIDIA copies to shared memory in the background. Elsewhere the next step waits in registers.
    static constexpr bool copies_async = Unit::kind == MatrixUnit::mma;
    static constexpr int stages = copies_async ? 3 : 2;
    /// Blocks that run together cover this many rows of blocks, so that both operands stay in the last cache.
    static constexpr int band = 16;

    /// One step of one operand.
    template <int rows>
    struct Operand {
        /// DPAS reads a tile with one instruction if it is contiguous.
        static constexpr bool whole_tiles = Unit::kind == MatrixUnit::dpas;
        static constexpr int stride = whole_tiles ? 16 : step + 8;
        static constexpr int own_runs = rows * step / 8 / most_threads;
        using Runs = uint32_t[own_runs][4];

        uint16_t values[rows * (whole_tiles ? step : stride)];

        static constexpr int place(int row, int k) {
            return row * stride + (whole_tiles ? k / 16 * rows * 16 + k % 16 : k);
        }
        QUERN_DEVICE static int own_row(int i) { return (i * most_threads + thread_index()) / (step / 8); }
        QUERN_DEVICE static int own_depth() { return thread_index() % (step / 8) * 8; }

        QUERN_DEVICE static void read(Runs& runs, const uint16_t* source, int depth, int present_rows) {
            QUERN_UNROLL
            for (int i = 0; i < own_runs; ++i) {
                const auto& run = view<Words<4>>(source + smaller(own_row(i), present_rows - 1) * depth + own_depth());
                QUERN_UNROLL
                for (int j = 0; j < 4; ++j) runs[i][j] = run.at[j];
            }
        }

        QUERN_DEVICE void write(const Runs& runs) {
            QUERN_UNROLL
            for (int i = 0; i < 4 * own_runs; ++i)
                view<Words<4>>(values + place(own_row(i / 4), own_depth())).at[i % 4] = runs[i / 4][i % 4];
        }
    };
    using Input = Operand<block_rows>;
    using Weights = Operand<block_channels>;

    struct Stage {
        Input input;
        Weights weights;
    };
    using Sums = typename Unit::Sums[shape.row_tiles][shape.channel_tiles];

    Gemm whole;

    QUERN_DEVICE static int own_row() { return Unit::warp() % shape.row_warps * 16 * shape.row_tiles; }
    QUERN_DEVICE static int own_channel() { return Unit::warp() / shape.row_warps * 16 * shape.channel_tiles; }

    QUERN_DEVICE static void multiply(Sums& sums, const Stage& stage, int k) {
        typename Unit::Left left[shape.row_tiles];
        QUERN_UNROLL
        for (int i = 0; i < shape.row_tiles; ++i) {
            left[i] = Unit::load_left(stage.input.values + Input::place(own_row() + 16 * i, k), Input::stride);
        }
        QUERN_UNROLL
        for (int j = 0; j < shape.channel_tiles; ++j) {
            const auto right =
                Unit::load_right(stage.weights.values + Weights::place(own_channel() + 16 * j, k), Weights::stride);
            QUERN_UNROLL
            for (int i = 0; i < shape.row_tiles; ++i) Unit::template multiply<Half::bf16>(sums[i][j], left[i], right);
        }
    }

    QUERN_DEVICE static void accumulate(const Gemm& product, Sums& sums, Stage* ring, int first_row,
                                        int first_channel) {
        const uint16_t* input = product.input + int64_t{first_row} * product.depth;
        const uint16_t* weights = product.weights + int64_t{first_channel} * product.depth;
        const int rows = product.rows - first_row;
        const int channels = product.channels - first_channel;
        typename Input::Runs input_runs;
        typename Weights::Runs weight_runs;
        const auto fetch = [&](int depth, Stage& stage) {
            if (depth < product.depth && copies_async) {
                copy_block<block_rows, step, most_threads>(stage.input.values, Input::stride, input + depth,
                                                           product.depth, rows);
                copy_block<block_channels, step, most_threads>(stage.weights.values, Weights::stride, weights + depth,
                                                               product.depth, channels);
            } else if (depth < product.depth) {
                Input::read(input_runs, input + depth, product.depth, rows);
                Weights::read(weight_runs, weights + depth, product.depth, channels);
            }
            commit_copies();
        };
        for (int i = 0; i < stages - 1; ++i) fetch(i * step, ring[i]);

        QUERN_ROLLED
        for (int depth = 0, current = 0; depth < product.depth; depth += step, current = (current + 1) % stages) {
            const auto fetch_next = [&] { fetch(depth + (stages - 1) * step, ring[(current + stages - 1) % stages]); };
            if constexpr (!copies_async) {
                ring[current].input.write(input_runs);
                ring[current].weights.write(weight_runs);
            }
            await_copies<stages - 2>();
            sync_block();
            if constexpr (!copies_async) fetch_next();
            multiply(sums, ring[current], 0);
            if constexpr (copies_async) fetch_next();
            multiply(sums, ring[current], 16);
        }
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        Gemm product = whole;
        if (whole.grouped()) {
            const RowPiece piece = whole.groups.pieces[block_y()];
            const int expert = piece.expert - whole.groups.first_expert;
            product.rows = expert >= 0 && expert < whole.groups.experts ? piece.rows : 0;
            product.input += int64_t{piece.first_row} * whole.depth;
            product.output += int64_t{piece.first_row} * whole.output_stride;
            product.weights += int64_t{larger(expert, 0)} * whole.channels * whole.depth;
        }
        const int channel_blocks = ceil_div(product.channels, block_channels);
        if (block_x() >= channel_blocks * ceil_div(product.rows, block_rows)) return;
        const int first_band_block = block_x() / (band * channel_blocks) * band;
        const int band_size = smaller(band, ceil_div(product.rows, block_rows) - first_band_block);
        const int in_band = block_x() % (band * channel_blocks);
        const int first_row = (first_band_block + in_band % band_size) * block_rows;
        const int first_channel = in_band / band_size * block_channels;
        Sums sums = {};
        accumulate(product, sums, &view<Stage>(shared), first_row, first_channel);

        QUERN_UNROLL
        for (int tile = 0; tile < shape.row_tiles * shape.channel_tiles; ++tile) {
            const int i = tile / shape.channel_tiles;
            const int j = tile % shape.channel_tiles;
            const int channel = first_channel + own_channel() + 16 * j;
            QUERN_UNROLL
            for (int k = 0; k < Unit::values; k += 2) {
                const int row = first_row + own_row() + 16 * i + Unit::row(k);
                if (row >= product.rows || channel >= product.channels) continue;
                view<uint32_t>(product.output + int64_t{row} * product.output_stride + channel + Unit::column(k)) =
                    pack_bf16(sums[i][j].at[k], sums[i][j].at[k + 1]);
            }
        }
    }
};

}  // namespace kernels

namespace {

template <class Kernel>
Launch launch_gemm(const Gemm& product) {
    const int blocks = ceil_div(product.grouped() ? most_piece_rows : product.rows, Kernel::block_rows) *
                       ceil_div(product.channels, Kernel::block_channels);
    Launch result = launch(Kernel::Unit::kind == MatrixUnit::none ? "gemm_plain" : "gemm", Kernel{product},
                           {blocks, std::max(product.groups.piece_count, 1)}, Kernel::most_threads,
                           Kernel::stages * sizeof(typename Kernel::Stage));
    result.flops = product.flops();
    return result;
}

}  // namespace

Launch gemm(const Gemm& product, const DeviceTraits& traits) {
    return with_unit(traits, KernelFamily::wide_products, [&]<class Unit>(UnitTag<Unit>) {
        if constexpr (Unit::kind != MatrixUnit::none) {
            // An expert has few rows, which the second shape suits.
            if (traits.options[KernelFamily::wide_products].tile_shape > 0 || product.grouped())
                return launch_gemm<kernels::GemmKernel<Unit, 1>>(product);
        }
        return launch_gemm<kernels::GemmKernel<Unit, 0>>(product);
    });
}

}  // namespace quern::gpu
