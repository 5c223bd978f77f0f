// The GEMV of panels for so many rows that reading their inputs would take longer than reading the weights. A warp
// multiplies two tiles by each input that it loads. A team of warps goes through the same splits together, and one more
// warp has the copy engine bring each input once for all of them. Where tiles are few, several teams share the splits.

#include <span>

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/special_kernels.h"
#include "backends/gpu/kernels/panels/matvec_sums.h"

namespace quern::gpu {
namespace kernels {

template <int row_tiles>
struct HopperMatvec {
    static constexpr bool starts_early = true;
    /// With more, a warp would not have the registers for two panels. A block fills its multiprocessor.
    static constexpr int warps = 12;
    static constexpr int most_threads = warps * warp_lanes;
    static constexpr int warp_tiles = 2;
    static constexpr int block_rows = 8 * row_tiles;
    /// The inputs of a panel pass through a team's ring in two halves.
    static constexpr int half_runs = 4;
    static constexpr int ring_size = 4;

    struct Ring {
        Words<4> halves[ring_size][row_tiles][half_runs][warp_lanes];
        hopper::Barrier filled[ring_size];
        hopper::Barrier drained[ring_size];
    };
    using Sums = Floats<4>[warp_tiles][row_tiles];
    using Totals = float[block_rows][warp_tiles * tile_rows + 4];

    /// How the blocks take one matrix, or a gate and its up matrix.
    struct Plan {
        int blocks = 0;
        int16_t block_warps = 0;  ///< side by side along the channels
        int16_t members = 0;      ///< of a team: that many for each paired matrix
        int16_t teams = 0;
        int16_t staged_bytes = 0;  ///< the room for a panel in shared memory

        // Shared memory holds the rows' factors, the teams' rings, the members' totals, and then each warp's panels.
        static constexpr int rings_at = block_rows * sizeof(float);
        constexpr int totals_at() const { return rings_at + teams * sizeof(Ring); }
        constexpr int panels_at() const { return totals_at() + members * sizeof(Totals); }
        constexpr int shared_bytes() const { return panels_at() + teams * members * warp_tiles * staged_bytes; }
    };

    OrderedMatvec product;
    int row_groups;
    int splits;
    Plan plans[op::max_joined_matrices];
    int16_t panel_bytes[op::max_joined_matrices];

    QUERN_DEVICE int panels() const { return product.matrices[0].panels(); }
    QUERN_DEVICE int first_row() const { return block_x() % row_groups * block_rows; }

    /// The panel that one of `teams` takes after this one. Past its last, that is `panels()`.
    QUERN_DEVICE int panel_after(int panel, int& split, int teams) const {
        if (panel + splits < panels()) return panel + splits;
        split += teams;
        return split < splits ? split : panels();
    }

    /// A lane takes a tile of rows, and absent ones repeat the last.
    QUERN_DEVICE void bring_inputs(Ring& ring, int team, int teams, int rows) const {
        const int row_tile = smaller(first_row() / 8 + lane_index(), (first_row() + rows - 1) / 8);
        const Words<4>* inputs = &view<Words<4>>(product.input.values) + row_tile * panels() * 8 * warp_lanes;
        unsigned turn = 0;
        for (int split = team, panel = team; panel < panels(); panel = panel_after(panel, split, teams)) {
            QUERN_ROLLED
            for (int half = 0; half < 2; ++half, ++turn) {
                const unsigned slot = turn % ring_size;
                ring.drained[slot].await(static_cast<int>(turn / ring_size) - 1);
                if (lane_index() == 0) ring.filled[slot].arrive_expecting(sizeof ring.halves[slot]);
                if (lane_index() < row_tiles) {
                    hopper::copy_bulk(ring.halves[slot][lane_index()],
                                      inputs + (panel * 2 + half) * half_runs * warp_lanes, sizeof ring.halves[slot][0],
                                      ring.filled[slot]);
                }
                sync_warp();
            }
        }
    }

    /// Finishes the norms that the input's producer left half done.
    QUERN_DEVICE void find_factors(const Plan& plan, int warp, int rows, float* factors) const {
        const int end = warps - plan.teams;
        const int spare = end - plan.teams * plan.members;
        // A row takes about half as long as a panel. Spare warps take all rows if that keeps nobody waiting.
        const int finders = 2 * spare * panels() >= rows * plan.teams ? spare : end;
        if (warp < end - finders) return;
        for (int row = end - 1 - warp; row < rows; row += finders) {
            const float factor = norm_factor(product.input, first_row() + row);
            if (lane_index() == 0) factors[row] = factor;
        }
    }

    /// What a multiplying warp does.
    struct WarpWork {
        const PackedMatrix& matrix;
        const std::byte* tiles[warp_tiles];
        std::byte* staged;
        Ring& ring;
        int teams;
        unsigned turn = 0;
    };

    /// Starts this panel of both tiles towards shared memory. A panel of floats is too large for that, and comes only
    /// as far as the last cache.
    QUERN_DEVICE void fetch_panels(const WarpWork& work, int panel, int bytes, bool staged) const {
        if (panel >= panels()) return;
        const int lane_bytes = staged ? 16 : 128;
        QUERN_UNROLL
        for (int tile = 0; tile < warp_tiles; ++tile) {
            const std::byte* source = work.tiles[tile] + panel * bytes;
            for (int first = 0; first < bytes; first += lane_bytes * warp_lanes) {
                const int offset = first + lane_bytes * lane_index();
                if (offset < bytes && staged) copy_async(work.staged + tile * bytes + offset, source + offset, true);
                if (offset < bytes && !staged) prefetch(source + offset);
            }
        }
        commit_copies();
    }

    template <TensorType type>
    QUERN_DEVICE void add_split(WarpWork& work, int split, Sums& sums) const {
        constexpr bool staged = !is_float_type(type);
        using Decoder = Panel<type, staged>;
        QUERN_ROLLED
        for (int panel = split; panel < panels(); panel += splits) {
            const auto decoder_of = [&](int tile) {
                return Decoder(work.matrix, staged ? work.staged + tile * Decoder::bytes
                                                   : work.tiles[tile] + panel * Decoder::bytes);
            };
            await_copies<0>();
            sync_warp();
            const Decoder decoders[warp_tiles]{decoder_of(0), decoder_of(1)};
            sync_warp();
            int next_split = split;
            fetch_panels(work, panel_after(panel, next_split, work.teams), Decoder::bytes, staged);
            QUERN_UNROLL
            for (int half = 0; half < 2; ++half, ++work.turn) {
                const unsigned slot = work.turn % ring_size;
                work.ring.filled[slot].await(static_cast<int>(work.turn / ring_size));
                QUERN_UNROLL
                for (int run = 0; run < half_runs; ++run) {
                    Words<4> inputs[row_tiles];
                    QUERN_UNROLL
                    for (int i = 0; i < row_tiles; ++i) inputs[i] = work.ring.halves[slot][i][run][lane_index()];
                    QUERN_UNROLL
                    for (int tile = 0; tile < warp_tiles; ++tile)
                        add_panel_run(decoders[tile], half * half_runs + run, inputs, sums[tile]);
                }
                sync_warp();
                if (lane_index() == 0) work.ring.drained[slot].arrive();
            }
        }
        QUERN_UNROLL
        for (int i = 0; i < warp_tiles * row_tiles; ++i) {
            QUERN_UNROLL
            for (float& sum : sums[i / row_tiles][i % row_tiles].at) sum *= Decoder::unit;
        }
    }

    QUERN_DEVICE static void add_to_totals(const Sums& sums, bool first, Totals& totals) {
        QUERN_UNROLL
        for (int tile = 0; tile < warp_tiles; ++tile) {
            QUERN_UNROLL
            for (int i = 0; i < 4 * row_tiles; ++i) {
                float& total = totals[hopper::Unit::column(i)][tile * tile_rows + hopper::Unit::row(i)];
                total = (first ? 0 : total) + sums[tile][i / 4].at[i % 4];
            }
        }
    }

    /// The teams take as many splits at a time, and then add them in turn.
    QUERN_DEVICE void multiply(WarpWork& work, const Plan& plan, int team, Totals& totals) const {
        QUERN_ROLLED
        for (int split = team; split - team < splits; split += plan.teams) {
            Sums sums = {};
            if (split < splits)
                with_exact_type(work.matrix.type, [&](auto tag) { add_split<decltype(tag)::type>(work, split, sums); });
            QUERN_ROLLED
            for (int turn = 0; turn < plan.teams; ++turn) {
                if (turn == team && split < splits) add_to_totals(sums, split == 0, totals);
                if (plan.teams > 1) hopper::sync_first_warps(plan.teams * plan.members);
            }
        }
    }

    QUERN_DEVICE void finish(int matrix, int first_channel, int rows, const float* factors,
                             const Totals* totals) const {
        constexpr int row_quads = warp_tiles * tile_rows / 4;
        const Plan& plan = plans[matrix];
        for (int item = thread_index(); item < plan.block_warps * block_rows * row_quads; item += most_threads) {
            const int member = item / (block_rows * row_quads);
            const int row = item / row_quads % block_rows;
            const int offset = item % row_quads * 4;
            const int channel = first_channel + member * warp_tiles * tile_rows + offset;
            PanelResults<4> results{.matrix = matrix,
                                    .row = first_row() + row,
                                    .channel = channel,
                                    .present = row < rows && channel < product.matrices[matrix].rows,
                                    .factor = factors[row],
                                    .sums = view<Floats<4>>(&totals[member][row][offset])};
            if (paired_matrices(product) == 2)
                results.up_sums = view<Floats<4>>(&totals[plan.block_warps + member][row][offset]);
            if (product.ending == Matvec::Ending::add && results.present) {
                results.residual = view<Floats<4>>(results.output(product));
                if (product.next_weight != nullptr)
                    results.next_weights = view<Floats<4>>(product.next_weight + channel);
            }
            results.store(product);
        }
    }

    QUERN_DEVICE void operator()([[maybe_unused]] std::byte* memory) const {
#if QUERN_HOPPER
        const int rows = smaller(*product.row_count - first_row(), block_rows);
        if (first_row() > 0 && rows <= 0) return;
        int matrix = 0;
        int block = block_x() / row_groups;
        while (block >= plans[matrix].blocks) block -= plans[matrix++].blocks;
        const Plan& plan = plans[matrix];
        const int first_tile = block * plan.block_warps * warp_tiles;
        float* factors = &view<float>(memory);
        Ring* rings = &view<Ring>(memory + plan.rings_at);
        Totals* totals = &view<Totals>(memory + plan.totals_at());
        if (thread_index() < plan.teams * ring_size) {
            rings[thread_index() / ring_size].filled[thread_index() % ring_size].initialise(1);
            rings[thread_index() / ring_size].drained[thread_index() % ring_size].initialise(plan.members);
        }
        hopper::publish_shared();
        sync_block();

        // The first warps multiply, and the last bring inputs.
        const int warp = same_in_warp(warp_index());
        const int first_bringer = warps - plan.teams;
        if (warp >= first_bringer) {
            await_dependencies();
            bring_inputs(rings[warp - first_bringer], warp - first_bringer, plan.teams, rows);
        } else if (warp >= plan.teams * plan.members) {
            await_dependencies();
            find_factors(plan, warp, rows, factors);
        } else {
            const int team = warp / plan.members;
            const int member = warp % plan.members;
            const int paired = member / plan.block_warps;
            WarpWork work{.matrix = product.matrices[matrix + paired],
                          .staged = memory + plan.panels_at() + warp * warp_tiles * plan.staged_bytes,
                          .ring = rings[team],
                          .teams = plan.teams};
            QUERN_UNROLL
            for (int i = 0; i < warp_tiles; ++i) {
                // Tiles past the last repeat it.
                const int tile =
                    smaller(first_tile + member % plan.block_warps * warp_tiles + i, work.matrix.tiles() - 1);
                work.tiles[i] = work.matrix.data + int64_t{tile} * panels() * panel_bytes[matrix + paired];
            }
            fetch_panels(work, team, panel_bytes[matrix + paired], !is_float_type(work.matrix.type));
            await_dependencies();
            find_factors(plan, warp, rows, factors);
            multiply(work, plan, team, totals[member]);
        }
        sync_block();
        finish(matrix, first_tile * tile_rows, rows, factors, totals);
#endif
    }
};

}  // namespace kernels

namespace {

/// With `block_warps` along the channels, as many teams as fit.
template <class Kernel>
typename Kernel::Plan plan_blocks(std::span<const PackedMatrix> paired, int block_warps, int splits,
                                  const DeviceTraits& traits) {
    if (has_few_floats(paired[0])) block_warps = 1;
    typename Kernel::Plan plan{.blocks = ceil_div(paired[0].tiles(), block_warps * Kernel::warp_tiles),
                               .block_warps = static_cast<int16_t>(block_warps),
                               .members = static_cast<int16_t>(block_warps * paired.size())};
    for (const PackedMatrix& matrix : paired) {
        if (!is_float_type(matrix.type))
            plan.staged_bytes = std::max<int16_t>(plan.staged_bytes, panel_bytes(matrix.type));
    }
    plan.teams = std::min(splits, Kernel::warps / (plan.members + 1));
    while (plan.shared_bytes() > traits.shared_bytes) --plan.teams;
    plan.teams = ceil_div(splits, ceil_div(splits, plan.teams));
    return plan;
}

template <int row_tiles>
Launch launch_hopper_matvec(const Matvec& product, const DeviceTraits& traits) {
    using Kernel = kernels::HopperMatvec<row_tiles>;
    Kernel kernel{OrderedMatvec(product), ceil_div(product.most_rows, Kernel::block_rows),
                  kernels::panel_splits(product, traits)};
    for (int i = 0; i < product.count; ++i) kernel.panel_bytes[i] = panel_bytes(kernel.product.matrices[i].type);
    const int paired = paired_matrices(product);
    const auto plans = std::span(kernel.plans, product.count / paired);
    const auto plan_all = [&](int block_warps) {
        int blocks = 0;
        for (size_t i = 0; i < plans.size(); ++i) {
            plans[i] = plan_blocks<Kernel>({kernel.product.matrices + i, static_cast<size_t>(paired)}, block_warps,
                                           kernel.splits, traits);
            blocks += plans[i].blocks * kernel.row_groups;
        }
        return blocks;
    };
    // The blocks are the narrowest that need no more waves than the widest.
    const int room = round_up(plan_all((Kernel::warps - 1) / paired), traits.multiprocessors);
    int blocks = plan_all(1);
    for (int block_warps = 2; blocks > room; ++block_warps) blocks = plan_all(block_warps);
    int shared_bytes = 0;
    for (const auto& plan : plans) shared_bytes = std::max(shared_bytes, plan.shared_bytes());
    Launch result = launch(product.name(), kernel, {blocks}, Kernel::most_threads, shared_bytes);
    result.bytes = kernel.product.bytes();
    return result;
}

bool suits_hopper_matvec(const Matvec& product) {
    // The copy engine would also bring an input's padding, which is undefined. Floats gain nothing, since their weights
    // outweigh the inputs.
    if (product.input.width % panel_columns != 0 || is_float_type(product.matrices[0].type)) return false;
    // Its few blocks leave some multiprocessors idle. Up to 16 rows, that costs more than sharing saves where the tiles
    // are few, as in a product that adds to the residual, or slow to decode.
    const bool gains_late = product.ending == Matvec::Ending::add || is_table_type(product.matrices[0].type);
    return product.rows_of_a_job() > (gains_late ? 16 : 8);
}

}  // namespace

std::vector<Launch> hopper_matvec(const Matvec& product, const DeviceTraits& traits) {
    if (!suits_hopper_matvec(product)) return panel_matvec(product, traits);
    return {product.most_rows <= 16 ? launch_hopper_matvec<2>(product, traits)
                                    : launch_hopper_matvec<4>(product, traits)};
}

}  // namespace quern::gpu
