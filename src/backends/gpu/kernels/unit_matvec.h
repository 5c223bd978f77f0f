#pragma once

#include "backends/gpu/kernels/matvec_block.h"
#include "backends/gpu/kernels/tiles.h"

/// The GEMV of host tiles on a matrix unit, in integers. A block takes 32 channels, and each warp four splits, two at a
/// time. A warp decodes each run once into shared memory of its own, beside that run of all rows, so it waits for no
/// other warp until its sums are whole.
namespace quern::gpu::kernels {

inline constexpr int unit_channels = host_tiles::tile_rows;

/// As arguments, both values are computed first, so Clang selects one. A plain `?:` becomes a branch, and a warp then
/// runs both of its sides.
QUERN_DEVICE uint32_t selected(bool condition, uint32_t chosen, uint32_t other) {
    return condition ? chosen : other;
}

template <class TileUnit, int block_rows>
struct UnitMatvec {
    using Unit = TileUnit;
    static constexpr bool starts_early = true;
    static constexpr bool needs_many_registers = true;
    static constexpr int most_warps = 16;
    static constexpr int most_threads = most_warps * Unit::lanes;
    static constexpr int warp_splits = 4;
    static constexpr int channel_tiles = unit_channels / 16;
    static constexpr int lane_channels = unit_channels / Unit::lanes;
    /// A tile's rows are the channels, and its columns the batch's rows. With 8 of those, a lane uses half of its sums.
    static constexpr int lane_sums = Unit::values * block_rows / 16;
    /// The first half of a WMMA lane's sums are columns 0 to 3 or 8 to 11.
    static constexpr bool rows_spread = block_rows == 8 && Unit::row_lanes == 2;

    using Sums = float[channel_tiles][lane_sums];

    /// Each run is three planes of quads: the codes of its two halves, and its factors.
    struct Stage {
        Words<4> weights[3][unit_channels];
        /// Of two runs. The spare quad keeps the planes in different banks.
        Words<4> inputs[2 * 3][16 + 1];
    };
    union WarpMemory {
        Stage stage;
        float sums[block_rows][unit_channels + 4];
    };
    struct Shared {
        float row_factors[block_rows];
        /// The second is the up matrix's.
        float totals[2][block_rows][unit_channels];
        WarpMemory warps[most_warps];
    };

    OrderedMatvec product;
    int row_groups;
    int splits;

    static constexpr int column_of_row(int row) { return rows_spread ? row / 4 * 8 + row % 4 : row; }
    static constexpr int row_of_column(int column) { return rows_spread ? column / 8 * 4 + column % 8 : column; }

    /// Eight lanes share a row, and six of them bring a quad of its two runs.
    struct InputLoads {
        static constexpr int pass_rows = Unit::lanes / 8;
        static constexpr int passes = block_rows / pass_rows;

        QUERN_DEVICE static int quad() { return smaller(Unit::lane() % 8, 5); }
        QUERN_DEVICE static int row(int pass) { return pass * pass_rows + Unit::lane() / 8; }

        QUERN_DEVICE InputLoads(const InputRows& input, const MatvecBlock& block, int run) {
            const unsigned row_quads = 3 * (input.width / 32);
            const unsigned first = smaller<unsigned>(3 * run + quad(), row_quads - 1);
            QUERN_UNROLL
            for (int i = 0; i < passes; ++i)
                quads[i] = load_words(&view<std::byte>(input.runs) + 16 * (block.row(row(i)) * row_quads + first));
        }

        template <class Run>
        QUERN_DEVICE void store(Stage& stage) const {
            QUERN_UNROLL
            for (int i = 0; i < passes; ++i) {
                const uint32_t* at = quads[i].at;
                const Floats<4> terms = input_terms<Run>({{0, 0, as_float(at[2]), as_float(at[3])}});
                const auto word = [&](int j) { return selected(quad() % 3 == 2, as_bits(terms.at[j]), at[j]); };
                stage.inputs[quad()][column_of_row(row(i))] = {{at[0], at[1], word(2), word(3)}};
            }
        }

        Words<4> quads[passes];
    };

    template <class Run>
    QUERN_DEVICE static void store_weights(const Run& weights, Stage& stage) {
        QUERN_UNROLL
        for (int i = 0; i < lane_channels; ++i) {
            const int channel = lane_channels * Unit::lane() + i;
            QUERN_UNROLL
            for (int half = 0; half < 2; ++half) {
                const auto codes = [&](int step) { return weights.codes(i, 4 * half + step); };
                stage.weights[half][channel] = {{codes(0), codes(1), codes(2), codes(3)}};
            }
            const Floats<4> factors = factors_of(weights, i);
            QUERN_UNROLL
            for (int j = 0; j < 4; ++j) {
                if (is_used<Run>(j)) (&view<float>(stage.weights[2]))[j * unit_channels + channel] = factors.at[j];
            }
        }
    }

    template <class Run>
    static constexpr bool is_used(int factor) {
        return factor % 2 < Run::groups && (factor < 2 || Run::has_minimum);
    }

    /// `inputs` are the planes of one run.
    template <class Run>
    QUERN_DEVICE static void multiply_run(const Stage& stage, const Words<4> (*inputs)[16 + 1], Sums& sums) {
        QUERN_UNROLL
        for (int tile = 0; tile < channel_tiles; ++tile) {
            const auto low = Unit::multiply_lines(stage.weights[0] + 16 * tile, inputs[0]);
            const auto high = Unit::multiply_lines(stage.weights[1] + 16 * tile, inputs[1]);
            QUERN_UNROLL
            for (int i = 0; i < lane_sums; ++i) {
                Floats<4> factors{};
                QUERN_UNROLL
                for (int j = 0; j < 4; ++j) {
                    if (is_used<Run>(j))
                        factors.at[j] = (&view<float>(stage.weights[2]))[j * unit_channels + 16 * tile + Unit::row(i)];
                }
                const int dots[]{static_cast<int>(low.at[i]), static_cast<int>(high.at[i])};
                const Floats<4> input = view<Floats<4>>(&inputs[2][Unit::column(i)]);
                sums[tile][i] = add_run<Run>(sums[tile][i], factors, dots, input);
            }
        }
        end_scheduling_group();
    }

    /// Leaves the tree of each warp's four splits in its memory.
    template <TensorType type>
    QUERN_DEVICE void multiply(const MatvecBlock& block, int block_split, WarpMemory* warps) const {
        using Run = TileRun<type, lane_channels>;
        const int runs = block.matrix.columns / 32;
        const int thread = unhoisted(thread_index());
        const int warp = same_in_warp(thread / Unit::lanes);
        const int first_split = block_split + warp * warp_splits;
        const int weight_row = block.first_channel + thread % Unit::lanes * lane_channels;
        WarpMemory& memory = warps[warp];
        FetchedRun<lane_channels> fetched[2];
        const auto fetch = [&](int i, int run, int row) {
            Run::fetch(block.matrix, row, smaller(run + i, runs - 1), fetched[i]);
        };
        fetch(0, first_split, weight_row);
        fetch(1, first_split, weight_row);
        await_dependencies();
        Sums tree = {};
        QUERN_ROLLED
        for (int split = first_split; split < first_split + warp_splits; split += 2) {
            Sums sums[2] = {};
            QUERN_ROLLED
            for (int run = split; run < runs; run += splits) {
                const InputLoads inputs(product.input, block, run);
                // The last step fetches runs that it does not use, since a branch would keep the loads from moving.
                const int next = run + splits < runs ? run + splits : first_split + 2;
                // Hoisted out of the loop, the addresses would be 64-bit registers, and each load would need an
                // addition.
                const int next_row = block.first_channel + unhoisted(thread) % Unit::lanes * lane_channels;
                QUERN_UNROLL
                for (int i = 0; i < 2; ++i) {
                    store_weights(Run(block.matrix, fetched[i], weight_row, smaller(run + i, runs - 1)), memory.stage);
                    fetch(i, next, next_row);
                    end_scheduling_group();
                    if (i == 0) inputs.template store<Run>(memory.stage);
                    sync_warp();
                    if (i == 0 || run + 1 < runs) multiply_run<Run>(memory.stage, memory.stage.inputs + 3 * i, sums[i]);
                    sync_warp();
                }
            }
            QUERN_UNROLL
            for (int i = 0; i < channel_tiles * lane_sums; ++i)
                tree[i / lane_sums][i % lane_sums] +=
                    sums[0][i / lane_sums][i % lane_sums] + sums[1][i / lane_sums][i % lane_sums];
        }
        QUERN_UNROLL
        for (int i = 0; i < channel_tiles * lane_sums; ++i) {
            const int tile = i / lane_sums;
            const int sum = i % lane_sums;
            memory.sums[row_of_column(Unit::column(sum))][16 * tile + Unit::row(sum)] = tree[tile][sum];
        }
    }

    /// A struct, since a large lambda may not be inlined.
    struct Multiplier {
        const UnitMatvec& kernel;
        MatvecBlock block;
        int first_split;
        WarpMemory* warps;

        template <TensorType type>
        QUERN_DEVICE void operator()(TypeTag<type> /*tag*/) const {
            // As a constant, the type leaves one case of a table type's decoder.
            MatvecBlock typed = block;
            typed.matrix.type = type;
            if constexpr (!is_float_type(type)) kernel.template multiply<family_of(type)>(typed, first_split, warps);
        }
    };

    /// Two warps' sums make a tree of eight splits.
    QUERN_DEVICE static void add_trees(Shared& shared, int which, bool first) {
        for (int item = thread_index(); item < block_rows * unit_channels; item += block_threads()) {
            const int row = item / unit_channels;
            const int channel = item % unit_channels;
            float sum = first ? 0 : shared.totals[which][row][channel];
            for (int warp = 0; warp < block_threads() / Unit::lanes; warp += 2)
                sum += shared.warps[warp].sums[row][channel] + shared.warps[warp + 1].sums[row][channel];
            shared.totals[which][row][channel] = sum;
        }
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        MatvecBlock block =
            find_matvec_block(product, block_rows, row_groups, [](const PackedMatrix&) { return unit_channels; });
        if (block.first_row > 0 && block.rows <= 0) return;
        auto& shared = view<Shared>(memory);
        const int matrices = paired_matrices(product);
        const int block_splits = block_threads() / Unit::lanes * warp_splits;
        QUERN_ROLLED
        for (int split = 0; split < matrices * splits; split += block_splits) {
            const int which = split < splits ? 0 : 1;
            if (which == 1) block.matrix = product.matrices[1];
            const int first_split = split - which * splits;
            if (split > 0) sync_block();
            with_exact_type(block.matrix.type, Multiplier{*this, block, first_split, shared.warps});
            if (split == 0) find_row_factors<Unit::lanes>(product, block, shared.row_factors);
            sync_block();
            add_trees(shared, which, first_split == 0);
        }
        // Each thread finishes the totals that it added.
        finish_matvec<unit_channels>(product, block, shared.row_factors, [&](int which, int row, int channel) {
            return shared.totals[which][row][channel];
        });
    }
};

}  // namespace quern::gpu::kernels
