// The GEMM of panels on Hopper, for short prompts. Two groups of warps take 64 channels each, and take turns: one
// decodes a panel into registers while the other multiplies. A third feeds them the input through the copy engine,
// which also brings each warp its panels.

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/special_kernels.h"
#include "backends/gpu/kernels/panels/gemm_operands.h"

namespace quern::gpu {
namespace kernels {

constexpr int panel_quads = panel_columns / 8;

/// A decoded run has its four lanes' columns 64 apart, so the input gets the same order: quad 4r + j of a panel holds
/// pair j of run r from each quarter. A block of rows is stored as [panel][quad][row], which makes any part of its
/// depth one copy.
struct InterleaveRows {
    static constexpr int threads = 256;
    static constexpr int rows = threads / 8;

    const BatchCounts* counts;
    const ExpertBlock* expert_blocks;
    InputRows input;
    int block_rows;
    Words<4>* interleaved;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int place = block_x() * rows + thread_index() / 8;
        const int run = thread_index() % 8;
        const int block = place / block_rows;
        const int line = place % block_rows;
        if (expert_blocks != nullptr ? line >= expert_blocks[block].rows : place >= counts->rows) return;
        const int row = expert_blocks != nullptr ? expert_blocks[block].first_row + line : place;
        Words<4> quarters[4] = {};
        QUERN_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int column = block_y() * panel_columns + 64 * i + 8 * run;
            if (column < input.width) quarters[i] = view<Words<4>>(input.values + int64_t{row} * input.width + column);
        }
        const int64_t panel = int64_t{block} * ceil_div(input.width, panel_columns) + block_y();
        Words<4>* first = interleaved + (panel * panel_quads + 4 * run) * block_rows + line;
        QUERN_UNROLL
        for (int j = 0; j < 4; ++j)
            first[j * block_rows] = {{quarters[0].at[j], quarters[1].at[j], quarters[2].at[j], quarters[3].at[j]}};
    }
};

/// A warp's panels, which the copy engine brings into `depth` slots of shared memory ahead of their use. Floats are too
/// large for a slot, and are read from the last cache.
template <int depth>
class StagedPanels {
public:
    struct Slots {
        alignas(16) std::byte panels[depth][panel_bytes(TensorType::q8_0)];
        hopper::Barrier filled[depth];
    };

    QUERN_DEVICE StagedPanels(const GemmBlock& block, Slots& slots)
        : slots_(slots),
          first_(first_panel_of(block)),
          bytes_(panel_bytes_of(block)),
          count_(ceil_div(block.end_column - block.first_column, panel_columns)) {
        if (lane_index() == 0) {
            QUERN_UNROLL
            for (hopper::Barrier& barrier : slots.filled) barrier.initialise(1);
            hopper::publish_shared();
            QUERN_UNROLL
            for (int index = 0; index < depth; ++index) bring(index);
            hopper::prefetch_bulk(first_, smaller(ahead, count_) * bytes_);
        }
        sync_warp();
    }

    /// In the order of the depth, from 0.
    QUERN_DEVICE void decode(const GemmBlock& block, unsigned index, Words<4> (&operands)[16]) {
        if (is_staged()) slots_.filled[index % depth].await(static_cast<int>(index / depth));
        with_exact_type(block.matrix.type, [&](auto tag) {
            constexpr TensorType type = decltype(tag)::type;
            const std::byte* panel = is_float_type(type) ? first_ + index * bytes_ : slots_.panels[index % depth];
            decode_operands<type, true>(block.matrix, panel, operands);
        });
        hopper::pin(operands);
        sync_warp();
        if (lane_index() != 0) return;
        bring(index + depth);
        if (static_cast<int>(index) + ahead < count_) hopper::prefetch_bulk(first_ + (index + ahead) * bytes_, bytes_);
    }

private:
    /// Panels that are on their way to the last cache.
    static constexpr int ahead = 4;

    QUERN_DEVICE bool is_staged() const { return bytes_ <= static_cast<int>(sizeof slots_.panels[0]); }

    QUERN_DEVICE void bring(unsigned index) {
        if (static_cast<int>(index) >= count_ || !is_staged()) return;
        hopper::Barrier& filled = slots_.filled[index % depth];
        filled.arrive_expecting(bytes_);
        hopper::copy_bulk(slots_.panels[index % depth], first_ + index * bytes_, bytes_, filled);
    }

    Slots& slots_;
    const std::byte* first_;
    int bytes_;
    int count_;
};

template <int block_rows>
struct HopperPanelGemm {
    static constexpr bool starts_early = true;
    static constexpr int multiplying_threads = 2 * hopper::group_threads;
    static constexpr int most_threads = multiplying_threads + hopper::group_threads;
    static constexpr int panel_stages = 4;
    static constexpr int stage_quads = panel_quads / panel_stages;
    static constexpr int stages = block_rows <= 192 ? 8 : 6;

    using Stage = Words<4>[stage_quads][block_rows];
    using Results = GemmResults<block_rows, multiplying_threads>;
    using Panels = StagedPanels<block_rows <= 128 ? 2 : 1>;
    struct Shared {
        Stage ring[stages];
        typename Panels::Slots weights[multiplying_threads / warp_lanes];
        hopper::Barrier filled[stages];
        hopper::Barrier emptied[stages];
    };
    static_assert(sizeof(Results) <= stages * sizeof(Stage));

    PackedGemm gemm;

    QUERN_DEVICE void feed(const GemmBlock& block, Shared& shared) const {
        const int64_t row_block = gemm.grouped() ? block_y() : block.first_row / block_rows;
        const int64_t first_panel = row_block * block.matrix.panels() + block.first_column / panel_columns;
        const Stage* source = &view<Stage>(gemm.input) + first_panel * panel_stages;
        const int count = ceil_div(block.end_column - block.first_column, panel_columns) * panel_stages;
        // The output is written only after these copies arrive, so this wait covers it too. No earlier kernel writes a
        // dense product's weights or counts.
        await_dependencies();
        QUERN_ROLLED
        for (int turn = 0; turn < count; ++turn) {
            shared.emptied[turn % stages].await(turn / stages - 1);
            shared.filled[turn % stages].arrive_expecting(sizeof(Stage));
            hopper::copy_bulk(shared.ring[turn % stages], source + turn, sizeof(Stage), shared.filled[turn % stages]);
        }
    }

    QUERN_DEVICE void multiply(const GemmBlock& block, Shared& shared) const {
        const int group = thread_index() / hopper::group_threads;
        Panels panels(block, shared.weights[warp_index()]);
        hopper::Sums sums[block_rows / 16] = {};
        const auto release = [&](unsigned used) {
            if (lane_index() == 0) shared.emptied[used % stages].arrive();
        };
        if (group == 1) hopper::give_turn(0);
        unsigned turn = 0;
        QUERN_ROLLED
        for (int column = block.first_column; column < block.end_column; column += panel_columns) {
            Words<4> operands[16];
            panels.decode(block, turn / panel_stages, operands);
            hopper::pin(sums);
            hopper::await_turn(group);
            QUERN_UNROLL
            for (int part = 0; part < panel_stages; ++part, ++turn) {
                shared.filled[turn % stages].await(static_cast<int>(turn / stages));
                const uint64_t input = hopper::describe_quads(shared.ring[turn % stages], block_rows);
                hopper::begin_products();
                QUERN_UNROLL
                for (int k = 0; k < stage_quads / 2; ++k) {
                    const Words<4>& weights = operands[part * stage_quads / 2 + k];
                    const uint64_t rows = input + 2 * k * block_rows;
                    constexpr int paired = block_rows / 128 * 128;
                    QUERN_UNROLL
                    for (int row = 0; row < paired; row += 128)
                        hopper::multiply_bf16<128>(sums + row / 16, weights, rows + row);
                    QUERN_UNROLL
                    for (int row = paired; row < block_rows; row += 64)
                        hopper::multiply_bf16<64>(sums + row / 16, weights, rows + row);
                }
                hopper::commit_products();
                if (part == panel_stages - 1 && (group == 0 || column + panel_columns < block.end_column))
                    hopper::give_turn(1 - group);
                hopper::await_products<1>();
                if (part > 0) release(turn - 1);
            }
            hopper::await_products<0>();
            hopper::pin(sums);
            release(turn - 1);
        }
        // The feeding warps have left, and count as arrived.
        sync_block();
        store_panel_sums(
            block, [&](int i) { return sums[i / 8].at[i % 8]; }, view<Results>(shared.ring));
    }

    QUERN_DEVICE void operator()([[maybe_unused]] std::byte* memory) const {
#if QUERN_HOPPER
        // The kernels before this one find a grouped product's blocks.
        if (gemm.grouped()) await_dependencies();
        const GemmBlock block = find_gemm_block(gemm, block_rows);
        if (block.rows <= 0) return;
        auto& shared = view<Shared>(memory);
        if (thread_index() < stages) {
            shared.filled[thread_index()].initialise(1);
            shared.emptied[thread_index()].initialise(multiplying_threads / warp_lanes);
            hopper::publish_shared();
        }
        sync_block();
        if (thread_index() < multiplying_threads) {
            hopper::grow_registers<240>();
            multiply(block, shared);
        } else {
            hopper::shrink_registers<24>();
            if (thread_index() == multiplying_threads) feed(block, shared);
        }
#endif
    }
};

}  // namespace kernels

namespace {

template <int rows>
Launch launch_hopper_gemm(const PackedGemm& product) {
    using Kernel = kernels::HopperPanelGemm<rows>;
    return launch(product.grouped() ? "hopper_experts_gemm" : "hopper_gemm", Kernel{product}, product.grid(rows),
                  Kernel::most_threads, sizeof(typename Kernel::Shared));
}

}  // namespace

Launch interleave_rows(const GemmProduct& product, int32_t block_rows, uint16_t* interleaved) {
    using Kernel = kernels::InterleaveRows;
    const Groups& groups = product.groups;
    const int32_t rows = product.batch.shape.rows;
    const Kernel kernel{product.batch.counts, groups.expert_blocks, product.input, block_rows,
                        reinterpret_cast<Words<4>*>(interleaved)};
    const int32_t places = groups.experts > 0 ? groups.expert_block_count * block_rows : rows;
    Launch result =
        launch("interleave_rows", kernel,
               {ceil_div(places, Kernel::rows), ceil_div(product.input.width, panel_columns)}, Kernel::threads);
    result.bytes = 4.0 * rows * product.input.width;
    return result;
}

Launch hopper_panel_gemm(const PackedGemm& product, const DeviceTraits& /*traits*/) {
    return product.block_rows == 64    ? launch_hopper_gemm<64>(product)
           : product.block_rows == 128 ? launch_hopper_gemm<128>(product)
           : product.block_rows == 192 ? launch_hopper_gemm<192>(product)
                                       : launch_hopper_gemm<256>(product);
}

}  // namespace quern::gpu
