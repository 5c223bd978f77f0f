// Products of 1 to 64 rows. A block takes one tile of 16 channels, and each of its warps one split.

#include "backends/gpu/kernels/expert_copy.h"
#include "backends/gpu/kernels/panels/matvec_sums.h"
#include "backends/gpu/kernels/tiles.h"

namespace quern::gpu {
namespace kernels {

/// Reads a warp's panels, `step` bytes apart.
template <TensorType type, bool ahead = has_crumbs(type)>
struct PanelReader {
    QUERN_DEVICE PanelReader(const PackedMatrix& /*matrix*/, const std::byte* /*first*/, bool /*any*/) {}

    QUERN_DEVICE Panel<type> take(const PackedMatrix& matrix, const std::byte* panel, int /*step*/, bool /*more*/) {
        return {matrix, panel};
    }
};

/// Two-bit panels are too small to keep the memory busy, so the next is under way while one is multiplied. Measured:
/// larger types lose by this.
template <TensorType type>
struct PanelReader<type, true> {
    QUERN_DEVICE PanelReader(const PackedMatrix& matrix, const std::byte* first, bool any) {
        if (any) next = {matrix, first};
    }

    QUERN_DEVICE Panel<type> take(const PackedMatrix& matrix, const std::byte* panel, int step, bool more) {
        const Panel<type> current = next;
        if (more) next = {matrix, panel + step};
        return current;
    }

    Panel<type> next{};
};

template <int row_tiles>
struct MatvecKernel {
    static constexpr bool starts_early = true;
    static constexpr int most_threads = most_panel_splits * warp_lanes;
    static constexpr int least_blocks = 3;
    static constexpr int rows_in_block = 8 * row_tiles;

    OrderedMatvec product;
    int row_groups;
    int splits;  ///< warps for each tile

    /// What a warp does.
    struct WarpWork {
        int matrix;  ///< not a pointer: on some platforms each lane has its own copy of the arguments
        int tile;
        int split;
        int first_row;
        int rows;
        // For a routed product: the tiles of the experts above this one, and how far below its input a row's output is.
        int stacked;
        int moved;
    };

    struct Shared {
        WarpWork warp_work[most_panel_splits];  ///< kept here through the main loop, which needs every register
        alignas(16) float addends[rows_in_block + 1]
                                 [tile_rows];  ///< the residual, and after its last row the next norm's weights
        float factors[rows_in_block];
        float sums[most_panel_splits][rows_in_block][tile_rows + 4];
    };

    /// Finishes the norms that the input's producer left half done.
    QUERN_DEVICE void find_factors(const WarpWork& work, Shared& shared) const {
        const int warps = block_threads() / warp_lanes;
        // The last warps have the fewest panels.
        for (int row = warps - 1 - warp_index(); row < work.rows; row += warps) {
            const float factor = norm_factor(product.input, work.first_row + row);
            if (lane_index() == 0) shared.factors[row] = factor;
        }
    }

    /// Starts fetching what the ending adds to, so that the block does not wait for it at its very end.
    QUERN_DEVICE void fetch_addends(const WarpWork& work, Shared& shared) const {
        if (product.ending != Matvec::Ending::add) return;
        const int channel = work.tile * tile_rows + thread_index() % 4 * 4;
        QUERN_ROLLED
        for (int row = thread_index() / 4; row <= work.rows; row += block_threads() / 4) {
            const float* source =
                row < work.rows ? product.output + (work.first_row + row) * product.output_stride : product.next_weight;
            if (source != nullptr) copy_async(&shared.addends[row][channel % tile_rows], source + channel, true);
        }
        commit_copies();
    }

    template <TensorType type>
    QUERN_DEVICE void accumulate(const WarpWork& work, Shared& shared, Floats<4>* sums) const {
        using Decoder = Panel<type>;
        const int panels = product.matrices[work.matrix].panels();
        constexpr int bytes = Decoder::bytes;
        const int step = splits * bytes;
        const std::byte* weights =
            product.matrices[work.matrix].data + (int64_t{work.stacked + work.tile} * panels + work.split) * bytes;
        if constexpr (is_float_type(type)) {
            // Such a panel is read piece by piece, and each piece would wait for memory.
            QUERN_ROLLED
            for (int i = 0; i < 4 && work.split + i * splits < panels; ++i) {
                QUERN_ROLLED
                for (int offset = 128 * lane_index(); offset < bytes; offset += 128 * warp_lanes)
                    prefetch(weights + i * step + offset);
            }
        }
        // Lanes of absent rows repeat the last row, and padded columns, whose weights are zero, repeat the first ones.
        int rows[row_tiles];
        QUERN_UNROLL
        for (int tile = 0; tile < row_tiles; ++tile) {
            const int row = work.first_row + smaller(8 * tile + lane_index() / 4, work.rows - 1);
            rows[tile] = (row / 8 * panels * 8 * 8 + row % 8) * 4;
        }

        const auto* inputs = &view<Words<4>>(product.input.values);
        PanelReader<type> reader(product.matrices[work.matrix], weights, work.split < panels);
        QUERN_ROLLED
        for (int panel = work.split; panel < panels; panel += splits, weights += step) {
            const Decoder decoder = reader.take(product.matrices[work.matrix], weights, step, panel + splits < panels);
            // Behind a branch, or the assembler would move the wait ahead of the first loads.
            if (panel < splits) {
                await_dependencies();
                fetch_addends(work, shared);
            }
            const auto multiply = [&](int run) {
                const bool padded = panel * panel_columns + lane_index() % 4 * 64 + run / 4 * 32 >=
                                    product.matrices[work.matrix].columns;
                const int first = padded ? 0 : (panel * 8 + run / 4 * 4) * warp_lanes + lane_index() % 4;
                // Asked for first, these arrive during the decoding.
                Words<4> inputs_of_run[row_tiles];
                QUERN_UNROLL
                for (int tile = 0; tile < row_tiles; ++tile)
                    inputs_of_run[tile] = (inputs + rows[tile] + first)[run % 4 * warp_lanes];
                add_panel_run(decoder, run, inputs_of_run, sums);
            };
            if constexpr (is_float_type(type)) {
                QUERN_UNROLL_BY(4)
                for (int run = 0; run < 8; ++run) multiply(run);
            } else {
                QUERN_UNROLL
                for (int run = 0; run < 8; ++run) multiply(run);
            }
        }
        QUERN_UNROLL
        for (int i = 0; i < 4 * row_tiles; ++i) sums[i / 4].at[i % 4] *= Decoder::unit;
    }

    QUERN_DEVICE Floats<1> total(const Shared& shared, int first_warp, int row, int channel) const {
        float sum = 0;
        for (int i = 0; i < splits; ++i) sum += shared.sums[first_warp + i][row][channel];
        return {{sum}};
    }

    /// A thread takes one channel, since the next kernel waits for the slowest thread.
    QUERN_DEVICE void finish(const WarpWork& work, const Shared& shared) const {
        // Whole warps stay in the loop, for the shuffles.
        for (int item = thread_index(); item < round_up(work.rows * tile_rows, warp_lanes); item += block_threads()) {
            const int row = smaller(item / tile_rows, work.rows - 1);
            const int offset = item % tile_rows;
            const int channel = work.tile * tile_rows + offset;
            PanelResults<1> results{
                .matrix = work.matrix,
                .row = work.first_row + work.moved + row,
                .channel = channel,
                .present = item < work.rows * tile_rows && channel < product.matrices[work.matrix].rows,
                .factor = shared.factors[row],
                .sums = total(shared, 0, row, offset),
                .stacked_channels = work.stacked * tile_rows};
            if (paired_matrices(product) == 2) results.up_sums = total(shared, splits, row, offset);
            if (product.ending == Matvec::Ending::add) {
                results.residual = {{shared.addends[row][offset]}};
                results.next_weights = {{shared.addends[work.rows][offset]}};
            }
            results.store(product);
        }
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        if (row_tiles == 1 && fetches_instead(product, product.matrices[0].tiles())) return;
        WarpWork work{
            .tile = block_x() / row_groups, .split = warp_index(), .first_row = block_x() % row_groups * rows_in_block};
        int index = 0;
        if (product.ending == Matvec::Ending::activate) {
            index = work.split >= splits ? 1 : 0;
            work.split -= index * splits;
        } else {
            while (work.tile >= product.matrices[index].tiles()) work.tile -= product.matrices[index++].tiles();
        }
        work.matrix = index;
        work.rows = smaller(*product.row_count - work.first_row, rows_in_block);
        if (work.first_row > 0 && work.rows <= 0) return;
        if (row_tiles == 1 && product.choices.table != nullptr) {
            const RoutedJob job = routed_job(product);
            if (!job.present) return;
            work.matrix += job.first_matrix;
            work.first_row = job.input_row;
            work.rows = 1;
            work.moved = job.output_row - job.input_row;
            work.stacked = job.expert * product.matrices[0].tiles();
        }

        auto& shared = view<Shared>(memory);
        if (lane_index() == 0) shared.warp_work[warp_index()] = work;
        Floats<4> sums[row_tiles] = {};
        with_exact_type(product.matrices[work.matrix].type,
                        [&](auto tag) { accumulate<decltype(tag)::type>(work, shared, sums); });
        sync_warp();
        work = shared.warp_work[warp_index()];
        find_factors(work, shared);
        QUERN_UNROLL
        for (int i = 0; i < 4 * row_tiles; ++i) {
            shared.sums[warp_index()][Mma<Nvidia>::column(i)][Mma<Nvidia>::row(i)] = sums[i / 4].at[i % 4];
        }
        await_copies<0>();
        sync_block();
        finish(work, shared);
    }
};

}  // namespace kernels

namespace {

template <int row_tiles>
Launch launch_matvec(const Matvec& product, const DeviceTraits& traits) {
    using Kernel = kernels::MatvecKernel<row_tiles>;
    const Kernel kernel{OrderedMatvec(product), ceil_div(product.rows_of_a_job(), Kernel::rows_in_block),
                        kernels::panel_splits(product, traits)};
    const int warps = kernel.splits * paired_matrices(product);
    const int shared_bytes =
        sizeof(typename Kernel::Shared) - (kernels::most_panel_splits - warps) * sizeof(Kernel::Shared::sums[0]);
    Launch result =
        launch(product.name(), kernel,
               {kernels::output_tiles(product) * kernel.row_groups, product.fetching_rows() + product.jobs()},
               warps * warp_lanes, shared_bytes);
    result.bytes = kernel.product.bytes();
    return result;
}

}  // namespace

std::vector<Launch> panel_matvec(const Matvec& product, const DeviceTraits& traits) {
    return {product.rows_of_a_job() <= 8 ? launch_matvec<1>(product, traits) : launch_matvec<2>(product, traits)};
}

}  // namespace quern::gpu
