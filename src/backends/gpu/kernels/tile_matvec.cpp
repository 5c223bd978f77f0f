// Products of 1 to 64 rows with host tiles, in integers. A block takes 16 channels. Run r of 32 columns belongs to
// split r % splits, and each warp has eight splits, which it adds as a tree. Integer sums are exact, so a row's result
// is the same whether lanes or the matrix unit made it.

#include "backends/gpu/kernels/activation.h"
#include "backends/gpu/kernels/host_tile.h"
#include "backends/gpu/kernels/tiles.h"

namespace quern::gpu {
namespace kernels {

template <class TileUnit, int rows_in_block>
struct TileMatvec {
    using Unit = TileUnit;
    static constexpr bool starts_early = true;
    static constexpr bool needs_many_registers = true;
    static constexpr int most_threads = 512;
    /// One row needs few registers, and many warps to keep its loads in flight.
    static constexpr int least_blocks = rows_in_block == 1 ? 2 : 1;

    struct Shared {
        float factors[rows_in_block];
        /// For each warp; the second is the up matrix's.
        float sums[most_threads / warp_lanes][2][rows_in_block][tile_rows];
    };
    using WarpSums = float[rows_in_block][tile_rows];

    Matvec product;
    int row_groups;
    int first_channels[op::max_joined_matrices];

    struct BlockWork {
        PackedMatrix matrix;
        int first_channel;
        int first_row;
        int rows;
        // For a routed product: the rows of the experts above this one, and how far below its input a row's output is.
        int stacked = 0;
        int moved = 0;

        /// Absent rows repeat the last.
        QUERN_DEVICE int row(int index) const { return first_row + smaller(index, rows - 1); }
    };

    QUERN_DEVICE int channels_of(const BlockWork& work) const { return block_channels(work.matrix, product); }

    QUERN_DEVICE const QuantisedRun& input_run(int row, int run) const {
        return product.input.runs[row * (product.input.width / 32) + run];
    }

    /// `input` is a run's scales and then its totals.
    template <class Run>
    QUERN_DEVICE static float add_run(float sum, const Run& weights, int channel, const int (&dots)[2],
                                      const Floats<4>& input) {
        QUERN_UNROLL
        for (int group = 0; group < Run::groups; ++group) {
            const float total = Run::groups == 1 ? input.at[2] + input.at[3] : input.at[2 + group];
            float codes = total * static_cast<float>(-Run::zero);
            QUERN_UNROLL
            for (int half = group; half < group + 2 / Run::groups; ++half) {
                codes = math::fma(input.at[half], static_cast<float>(dots[half]), codes);
            }
            sum = math::fma(weights.scale(channel, group), codes, sum);
            if (Run::has_minimum) sum = math::fma(weights.minimum(channel, group), total, sum);
        }
        return sum;
    }

    template <TensorType type>
    QUERN_DEVICE void add_quantised(const BlockWork& work, const TileRun<type, 4>& weights, int run,
                                    float (&sums)[rows_in_block][4]) const {
        QUERN_UNROLL
        for (int row = 0; row < rows_in_block; ++row) {
            const QuantisedRun& input = input_run(work.row(row), run);
            const Words<8> codes = view<Words<8>>(input.codes);
            const Floats<4> factors = view<Floats<4>>(input.scales);
            QUERN_UNROLL
            for (int channel = 0; channel < 4; ++channel) {
                int dots[2] = {};
                QUERN_UNROLL
                for (int step = 0; step < 8; ++step) {
                    dots[step / 4] = dot_bytes(weights.codes(channel, step), codes.at[step], dots[step / 4]);
                }
                sums[row][channel] = add_run(sums[row][channel], weights, channel, dots, factors);
            }
            if (row % 4 == 3) end_scheduling_group();
        }
    }

    template <TensorType type>
    QUERN_DEVICE void add_floats(const BlockWork& work, const TileRun<type, 4>& weights, int run,
                                 float (&sums)[rows_in_block][4]) const {
        QUERN_ROLLED
        for (int first = 0; first < 32; first += 8) {
            Floats<4> columns[8];
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) columns[i] = weights.column(first + i);
            QUERN_UNROLL
            for (int row = 0; row < rows_in_block; ++row) {
                const uint16_t* input = product.input.values + work.row(row) * product.input.width;
                const Floats<8> values = widen_bf16<8>(view<Words<4>>(input + 32 * run + first));
                QUERN_UNROLL
                for (int i = 0; i < 32; ++i)
                    sums[row][i % 4] = math::fma(columns[i / 4].at[i % 4], values.at[i / 4], sums[row][i % 4]);
                if (row % 4 == 3) end_scheduling_group();
            }
        }
    }

    /// A lane has four channels, so four lanes make a split, or one in a narrower block.
    template <TensorType type>
    QUERN_DEVICE void multiply_in_lanes(const BlockWork& work, WarpSums& result) const {
        const int shift = is_float_type(type) && channels_of(work) == 4 ? 0 : 2;
        const int thread = unhoisted(thread_index());
        const int channel = (thread & ((1 << shift) - 1)) * 4;
        const int splits = block_threads() >> shift;
        float sums[rows_in_block][4] = {};
        QUERN_ROLLED
        for (int run = thread >> shift; run < work.matrix.columns / 32; run += splits) {
            const auto weights = load_run<type, 4>(work.matrix, work.stacked + work.first_channel + channel, run);
            if (run < splits) await_dependencies();
            if constexpr (is_float_type(type)) {
                add_floats<type>(work, weights, run, sums);
            } else {
                add_quantised<type>(work, weights, run, sums);
            }
        }
        QUERN_UNROLL
        for (int i = 0; i < 4 * rows_in_block; ++i) {
            float sum = sums[i / 4][i % 4];
            QUERN_UNROLL
            for (int distance = 1; distance < warp_lanes; distance *= 2) {
                if (distance >> shift > 0) sum += shuffle_xor(sum, distance);
            }
            if (lane_index() >> shift == 0) result[i / 4][channel + i % 4] = sum;
        }
    }

    /// The tile's rows are the channels, and its columns the batch's rows.
    template <TensorType type>
    QUERN_DEVICE void multiply_in_unit(const BlockWork& work, WarpSums& result) const {
        const int runs = work.matrix.columns / 32;
        float tree[3][8] = {};
        QUERN_ROLLED
        for (int split = 0; split < 8; ++split) {
            float sums[8] = {};
            QUERN_ROLLED
            for (int run = 8 * warp_index() + split; run < runs; run += block_threads() / 4) {
                const auto weights =
                    load_run<type, 1>(work.matrix, work.stacked + work.first_channel + Unit::row(0), run);
                Words<8> dots[2];
                QUERN_UNROLL
                for (int half = 0; half < 2; ++half) {
                    const auto codes = [&](int step) { return weights.codes(0, 4 * half + step); };
                    const auto& input = input_run(work.row(Unit::right_column()), run);
                    dots[half] = Unit::multiply_bytes({{codes(0), codes(1), codes(2), codes(3)}},
                                                      view<Words<4>>(input.codes + 4 * half));
                }
                QUERN_UNROLL
                for (int i = 0; i < 8; ++i) {
                    const int half_dots[]{static_cast<int>(dots[0].at[i]), static_cast<int>(dots[1].at[i])};
                    sums[i] = add_run(sums[i], weights, 0, half_dots,
                                      view<Floats<4>>(input_run(work.row(Unit::column(i)), run).scales));
                }
            }
            // Each level of the tree holds a left branch until its right one is whole.
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) {
                QUERN_UNROLL
                for (int level = 0; level < 3; ++level) {
                    const int place = split % (2 << level);
                    tree[level][i] = place == (1 << level) - 1 ? sums[i] : tree[level][i];
                    sums[i] = place == (2 << level) - 1 ? sums[i] + tree[level][i] : sums[i];
                }
                if (split == 7) result[Unit::column(i)][Unit::row(0)] = sums[i];
            }
        }
    }

    QUERN_DEVICE void finish(const BlockWork& work, const Shared& shared, int first_output) const {
        // Whole warps stay in the loop, for the shuffles.
        for (int item = thread_index(); item < round_up(work.rows * tile_rows, warp_lanes); item += block_threads()) {
            const int thread_row = smaller(item / tile_rows, work.rows - 1);
            const int row = work.first_row + work.moved + thread_row;
            const int channel = work.first_channel + item % tile_rows;
            const bool present =
                item < work.rows * tile_rows && channel < work.matrix.rows && item % tile_rows < channels_of(work);
            const auto total = [&](int which) {
                float sum = 0;
                for (int warp = 0; warp < block_threads() / warp_lanes; ++warp)
                    sum += shared.sums[warp][which][thread_row][item % tile_rows];
                return sum * shared.factors[thread_row];
            };
            float value = total(0);
            if (product.ending == Matvec::Ending::activate) {
                const float up = product.count == 2 ? total(1) : 0;
                store_values<1>(product.next, row, channel,
                                activated<1>(product.activation, work.stacked + channel, {{value}}, {{up}}), present);
                continue;
            }
            float* output = product.output + int64_t{row} * product.output_stride + first_output + channel;
            if (present && product.ending == Matvec::Ending::add) value += *output;
            if (present) *output = value;
            if (product.next_weight == nullptr) continue;
            const float squares = sum_lanes<tile_rows>(value * value);
            store_values<1>(product.next, row, channel, {{value * product.next_weight[channel]}}, present);
            if (present && item % tile_rows == 0)
                product.next.squares[row * work.matrix.tiles() + channel / tile_rows] = squares;
        }
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        const bool paired = product.ending == Matvec::Ending::activate && product.count == 2;
        int block = block_x() / row_groups;
        BlockWork work{product.matrices[0], 0, block_x() % row_groups * rows_in_block};
        int first_output = first_channels[0];
        // Constant indices keep the arguments out of private memory.
        QUERN_UNROLL
        for (int i = 1; i < op::max_joined_matrices; ++i) {
            const int blocks = channels_of(work) == 4 ? ceil_div(work.matrix.rows, 4) : work.matrix.tiles();
            if (block < blocks) break;
            block -= blocks;
            work.matrix = product.matrices[i];
            first_output = first_channels[i];
        }
        work.first_channel = block * channels_of(work);
        work.rows = smaller(*product.row_count - work.first_row, rows_in_block);
        if (work.first_row > 0 && work.rows <= 0) return;
        bool takes_shared = false;
        if (rows_in_block == 1 && product.choices.table != nullptr) {
            const RoutedJob job = routed_job(product);
            if (!job.present) return;
            takes_shared = job.first_matrix > 0;
            if (takes_shared) work.matrix = product.matrices[2];
            work.first_row = job.input_row;
            work.moved = job.output_row - job.input_row;
            work.stacked = job.expert * work.matrix.rows;
        }

        auto& shared = view<Shared>(memory);
        QUERN_ROLLED
        for (int which = 0; which < (paired ? 2 : 1); ++which) {
            if (which == 1) work.matrix = product.matrices[1];
            if (which == 1 && takes_shared) work.matrix = product.matrices[3];
            with_type(work.matrix.type, [&](auto tag) {
                constexpr TensorType type = decltype(tag)::type;
                if constexpr (Unit::kind == MatrixUnit::none || is_float_type(type)) {
                    multiply_in_lanes<type>(work, shared.sums[warp_index()][which]);
                } else {
                    multiply_in_unit<type>(work, shared.sums[warp_index()][which]);
                }
            });
        }
        await_dependencies();
        // The last warps have the fewest runs.
        const int warps = block_threads() / warp_lanes;
        for (int row = warps - 1 - warp_index(); row < work.rows; row += warps) {
            const float factor = norm_factor(product.input, work.first_row + row);
            if (lane_index() == 0) shared.factors[row] = factor;
        }
        sync_block();
        finish(work, shared, first_output);
    }
};

}  // namespace kernels

namespace {

template <class Unit, int rows>
Launch launch_matvec(const Matvec& product, const DeviceTraits& traits) {
    using Kernel = kernels::TileMatvec<Unit, rows>;
    const MatvecOrder order(product);
    Kernel kernel{product, ceil_div(product.rows_of_a_job(), rows)};
    std::copy_n(order.matrices, product.count, kernel.product.matrices);
    std::copy_n(order.first_channels, product.count, kernel.first_channels);
    const int blocks = order.blocks;
    const int threads = matvec_threads(blocks * product.choices.taken(), product.input.width, traits);
    const size_t unused = (Kernel::most_threads - threads) / warp_lanes * sizeof(Kernel::Shared::sums[0]);
    Launch result = launch(product.name(), kernel, {blocks * kernel.row_groups, product.jobs()}, threads,
                           sizeof(typename Kernel::Shared) - unused);
    result.bytes = order.bytes;
    return result;
}

}  // namespace

Launch tile_matvec(const Matvec& product, const DeviceTraits& traits) {
    using Lanes = Software<warp_lanes>;
    if (product.rows_of_a_job() == 1) return launch_matvec<Lanes, 1>(product, traits);
    if (product.most_rows <= 4) return launch_matvec<Lanes, 4>(product, traits);
    return with_unit(traits, KernelFamily::gemv, [&]<class Unit>(UnitTag<Unit>) {
        if constexpr (Unit::kind == MatrixUnit::wmma_rdna3 || Unit::kind == MatrixUnit::wmma_rdna4) {
            return launch_matvec<Unit, 16>(product, traits);
        } else {
            return launch_matvec<Lanes, 8>(product, traits);
        }
    });
}

}  // namespace quern::gpu
