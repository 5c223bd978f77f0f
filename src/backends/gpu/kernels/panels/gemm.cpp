// The GEMM of panels. Each warp takes one tile of 16 channels. It decodes a whole panel into registers, as the left
// operands of its products, while the block copies the next 256 columns of its rows into shared memory. Only decoding
// knows the type, so one loop serves them all.

#include "backends/gpu/kernels/panels/gemm_operands.h"

namespace quern::gpu {
namespace kernels {

template <int block_rows>
struct PanelGemm {
    static constexpr int warps = gemm_channels / tile_rows;
    static constexpr int most_threads = warps * warp_lanes;
    static constexpr int least_blocks = 2;
    static constexpr int row_tiles = block_rows / 8;
    static constexpr int runs = panel_columns / 8;

    /// A lane reads one quarter of a row. The spare run after each quarter keeps the lanes in different banks.
    using Stage = Words<4>[block_rows][4][runs / 4 + 1];
    using Results = GemmResults<block_rows, most_threads>;
    static constexpr size_t shared_bytes = 2 * sizeof(Stage);
    static_assert(sizeof(Results) <= shared_bytes);

    PackedGemm gemm;

    QUERN_DEVICE void copy_rows(const InputCopier<warps>& copier, int first_column, Stage& stage) const {
        const int column = first_column + 8 * lane_index();
        const bool present = column < gemm.depth;
        Words<4>* first = &stage[warp_index()][lane_index() / 8][lane_index() % 8];
        QUERN_UNROLL
        for (int pass = 0; pass < block_rows / warps; ++pass)
            copy_async(first + pass * warps * sizeof stage[0] / 16, copier.source(pass, present ? column : 0), present);
        commit_copies();
    }

    QUERN_DEVICE static void multiply(const Words<4> (&operands)[16], const Stage& stage,
                                      Floats<4> (&sums)[row_tiles]) {
        QUERN_UNROLL
        for (int run = 0; run < 8; ++run) {
            QUERN_UNROLL
            for (int tile = 0; tile < row_tiles; ++tile) {
                const Words<4> input = stage[8 * tile + lane_index() / 4][lane_index() % 4][run];
                Nvidia::mma<Half::bf16>(sums[tile].at, operands[2 * run], input.at[0], input.at[1]);
                Nvidia::mma<Half::bf16>(sums[tile].at, operands[2 * run + 1], input.at[2], input.at[3]);
            }
        }
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const GemmBlock block = find_gemm_block(gemm, block_rows);
        if (block.rows <= 0) return;
        PanelStream panels(block);

        // Background copies would all queue for a repeated last row, so the batch's padding is copied as it is.
        const int copied_rows = gemm.grouped() ? block.rows : smaller(gemm.most_rows - block.first_row, block_rows);
        const InputCopier<warps> copier(gemm, block, copied_rows, warp_index());
        auto* ring = &view<Stage>(shared);
        copy_rows(copier, block.first_column, ring[0]);
        Floats<4> sums[row_tiles] = {};
        QUERN_ROLLED
        for (int column = block.first_column, current = 0; column < block.end_column;
             column += panel_columns, current = 1 - current) {
            Words<4> operands[16];
            panels.decode_next(block, column, operands);
            await_copies<0>();
            sync_block();
            if (column + panel_columns < block.end_column) copy_rows(copier, column + panel_columns, ring[1 - current]);
            multiply(operands, ring[current], sums);
        }

        sync_block();
        store_panel_sums(
            block, [&](int i) { return sums[i / 4].at[i % 4]; }, view<Results>(shared));
    }
};

}  // namespace kernels

namespace {

template <int rows>
Launch launch_panel_gemm(const PackedGemm& product) {
    using Kernel = kernels::PanelGemm<rows>;
    return launch(product.name(), Kernel{product}, product.grid(rows), Kernel::most_threads, Kernel::shared_bytes);
}

}  // namespace

Launch panel_gemm(const PackedGemm& product, const DeviceTraits& /*traits*/) {
    return product.block_rows <= 16   ? launch_panel_gemm<16>(product)
           : product.block_rows == 32 ? launch_panel_gemm<32>(product)
                                      : launch_panel_gemm<64>(product);
}

}  // namespace quern::gpu
