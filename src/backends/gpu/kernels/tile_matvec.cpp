// The GEMV of host tiles in lanes, with integer dot products. A block takes 16 channels, and each warp eight splits.

#include "backends/gpu/kernels/expert_copy.h"
#include "backends/gpu/kernels/matvec_block.h"

namespace quern::gpu {
namespace kernels {

template <int rows_in_block>
struct TileMatvec {
    static constexpr bool needs_many_registers = true;
    static constexpr int most_threads = 512;
    /// One row needs few registers, and many warps to keep its loads in flight, unless it fetches ahead.
    static constexpr int least_blocks = rows_in_block == 1 && !gemv_fetches_ahead ? 2 : 1;

    struct Shared {
        float factors[rows_in_block];
        /// For each warp; the second is the up matrix's.
        float sums[most_threads / warp_lanes][2][rows_in_block][tile_rows];
    };
    using WarpSums = float[rows_in_block][tile_rows];

    OrderedMatvec product;
    int row_groups;

    QUERN_DEVICE const QuantisedRun& input_run(int row, int run) const {
        return product.input.runs[row * (product.input.width / 32) + run];
    }

    template <TensorType type>
    QUERN_DEVICE void add_quantised(const MatvecBlock& block, const TileRun<type, 4>& weights, int run,
                                    float (&sums)[rows_in_block][4]) const {
        QUERN_UNROLL
        for (int row = 0; row < rows_in_block; ++row) {
            const QuantisedRun& input = input_run(block.row(row), run);
            const Words<8> codes = view<Words<8>>(input.codes);
            const Floats<4> terms = input_terms<TileRun<type, 4>>(view<Floats<4>>(input.scales));
            QUERN_UNROLL
            for (int channel = 0; channel < 4; ++channel) {
                int dots[2] = {};
                QUERN_UNROLL
                for (int step = 0; step < 8; ++step) {
                    dots[step / 4] = dot_bytes(weights.codes(channel, step), codes.at[step], dots[step / 4]);
                }
                sums[row][channel] =
                    add_run<TileRun<type, 4>>(sums[row][channel], factors_of(weights, channel), dots, terms);
            }
        }
        end_scheduling_group();
    }

    template <TensorType type>
    QUERN_DEVICE void add_floats(const MatvecBlock& block, const TileRun<type, 4>& weights, int run,
                                 float (&sums)[rows_in_block][4]) const {
        QUERN_ROLLED
        for (int first = 0; first < 32; first += 8) {
            Floats<4> columns[8];
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) columns[i] = weights.column(first + i);
            QUERN_UNROLL
            for (int row = 0; row < rows_in_block; ++row) {
                const uint16_t* input = product.input.values + block.row(row) * product.input.width;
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
    QUERN_DEVICE void multiply(const MatvecBlock& block, WarpSums& result) const {
        const int shift = is_float_type(type) && block.channels == 4 ? 0 : 2;
        // The caller's loop is over matrices.
        const int thread = unhoisted_by(unhoisted(thread_index()), block.matrix.columns);
        const int channel = (thread & ((1 << shift) - 1)) * 4;
        const int splits = block_threads() >> shift;
        float sums[rows_in_block][4] = {};
        const int runs = block.matrix.columns / 32;
        // One row leaves the registers to fetch a run while the one before is multiplied.
        constexpr bool fetches_ahead =
            gemv_fetches_ahead && rows_in_block == 1 && !is_float_type(type) && !is_table_type(type);
        const int first_row = block.stacked + block.first_channel;
        FetchedRun<4> fetched;
        if constexpr (fetches_ahead)
            TileRun<type, 4>::fetch(block.matrix, first_row + channel, smaller(thread >> shift, runs - 1), fetched);
        QUERN_ROLLED
        for (int run = thread >> shift; run < runs; run += splits) {
            if constexpr (fetches_ahead) {
                const TileRun<type, 4> weights(block.matrix, fetched, first_row + channel, run);
                if (run + splits < runs)
                    TileRun<type, 4>::fetch(block.matrix, first_row + channel, run + splits, fetched);
                add_quantised<type>(block, weights, run, sums);
            } else {
                // A dozen types share this loop, and each has addresses of its own.
                const int lane_channel = type == any_nibbles ? unhoisted_by(channel, run) : channel;
                const auto weights = load_run<type, 4>(block.matrix, first_row + lane_channel, run);
                if constexpr (is_float_type(type)) {
                    add_floats<type>(block, weights, run, sums);
                } else {
                    add_quantised<type>(block, weights, run, sums);
                }
            }
        }
        QUERN_UNROLL
        for (int i = 0; i < 4 * rows_in_block; ++i) {
            float sum = sums[i / 4][i % 4];
            QUERN_UNROLL
            for (int distance = 1; distance < warp_lanes; distance *= 2) {
                if (distance >> shift > 0) sum += shuffle_xor(sum, distance);
            }
            if (thread % warp_lanes >> shift == 0) result[i / 4][channel + i % 4] = sum;
        }
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        if (rows_in_block == 1 && fetches_instead(product, product.matrices[0].tiles())) return;
        const bool paired = product.ending == Matvec::Ending::activate && product.count == 2;
        MatvecBlock block = find_matvec_block(product, rows_in_block, row_groups, [&](const PackedMatrix& matrix) {
            return lane_channels(matrix, product);
        });
        if (block.first_row > 0 && block.rows <= 0) return;
        bool takes_shared = false;
        if (rows_in_block == 1 && product.choices.table != nullptr) {
            const RoutedJob job = routed_job(product);
            if (!job.present) return;
            takes_shared = job.first_matrix > 0;
            if (takes_shared) block.matrix = product.matrices[2];
            block.first_row = job.input_row;
            block.moved = job.output_row - job.input_row;
            block.stacked = job.expert * block.matrix.rows;
        }

        auto& shared = view<Shared>(memory);
        // The ending would otherwise keep the whole block waiting for memory.
        if (product.next_weight != nullptr && thread_index() == 0) prefetch(product.next_weight + block.first_channel);
        QUERN_ROLLED
        for (int which = 0; which < (paired ? 2 : 1); ++which) {
            if (which == 1) block.matrix = product.matrices[1];
            if (which == 1 && takes_shared) block.matrix = product.matrices[3];
            with_type(block.matrix.type,
                      [&](auto tag) { multiply<decltype(tag)::type>(block, shared.sums[warp_index()][which]); });
        }
        find_row_factors<warp_lanes>(product, block, shared.factors);
        sync_block();
        finish_matvec<tile_rows>(product, block, shared.factors, [&](int which, int row, int channel) {
            float sum = 0;
            for (int warp = 0; warp < block_threads() / warp_lanes; ++warp)
                sum += shared.sums[warp][which][row][channel];
            return sum;
        });
    }
};

}  // namespace kernels

namespace {

template <int rows>
Launch lane_matvec(const MatvecPart& part) {
    using Kernel = kernels::TileMatvec<rows>;
    const OrderedMatvec& product = part.product;
    const Kernel kernel{product, ceil_div(product.rows_of_a_job(), rows)};
    const int threads = 4 * part.splits;
    const size_t unused = (Kernel::most_threads - threads) / warp_lanes * sizeof(Kernel::Shared::sums[0]);
    return launch(product.name(), kernel, {part.blocks() * kernel.row_groups, product.fetching_rows() + product.jobs()},
                  threads, sizeof(typename Kernel::Shared) - unused);
}

}  // namespace

std::vector<Launch> tile_matvec(const Matvec& product, const DeviceTraits& traits) {
    const int rows = product.rows_of_a_job();
    std::vector<Launch> launches;
    for (const MatvecPart& part :
         matvec_parts(product, traits, traits.unit_for(KernelFamily::gemv) != MatrixUnit::none)) {
        launches.push_back(part.in_unit ? unit_matvec(part, traits)
                           : rows == 1  ? lane_matvec<1>(part)
                           : rows == 2  ? lane_matvec<2>(part)
                                        : lane_matvec<4>(part));
        launches.back().bytes = part.product.bytes();
    }
    return launches;
}

}  // namespace quern::gpu
