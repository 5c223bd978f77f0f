#pragma once

#include "backends/gpu/kernels/gemm_block.h"
#include "backends/gpu/kernels/panels/panel.h"
#include "backends/gpu/kernels/tiles.h"

/// What the GEMMs of panels share. Each warp takes one tile of 16 channels, whose weights are its left operands.
namespace quern::gpu::kernels {

/// A run of both sides is two left operands.
template <TensorType type, bool staged>
QUERN_DEVICE void decode_operands(const PackedMatrix& matrix, const std::byte* panel, Words<4> (&operands)[16]) {
    const Panel<type, staged> decoder(matrix, panel);
    QUERN_UNROLL
    for (int i = 0; i < 16; ++i) {
        const Words<4> weights = decoder.run(i % 2, i / 2);
        QUERN_UNROLL
        for (int j = 0; j < 4; ++j) {
            // Weights that came straight from a load would keep its order of registers, and every type would then
            // pay for moves before each product. So bf16 is halved here, and doubled in the end.
            operands[i / 2 * 2 + j / 2].at[j % 2 * 2 + i % 2] =
                type == TensorType::bf16 ? mul_bf16x2(weights.at[j], 0x3f003f00U) : weights.at[j];
        }
    }
}

QUERN_DEVICE int panel_bytes_of(const GemmBlock& block) {
    return block.tile_bytes / block.matrix.panels();
}

/// Of this warp. The others follow it in memory.
QUERN_DEVICE const std::byte* first_panel_of(const GemmBlock& block) {
    const int tile = (block.first_weight_row + smaller(tile_rows * warp_index(), block.channels - 1)) / tile_rows;
    return block.matrix.data +
           (int64_t{tile} * block.matrix.panels() + block.first_column / panel_columns) * panel_bytes_of(block);
}

/// A warp's panels, in the order of the depth.
class PanelStream {
public:
    QUERN_DEVICE explicit PanelStream(const GemmBlock& block)
        : bytes_(panel_bytes_of(block)), panel_(first_panel_of(block)) {
        QUERN_ROLLED
        for (int distance = 1; distance < ahead; ++distance) request(block, block.first_column, distance);
    }

    /// `column` is that panel's first.
    QUERN_DEVICE void decode_next(const GemmBlock& block, int column, Words<4> (&operands)[16]) {
        request(block, column, ahead);
        with_exact_type(block.matrix.type,
                        [&](auto tag) { decode_operands<decltype(tag)::type, false>(block.matrix, panel_, operands); });
        panel_ += bytes_;
    }

private:
    /// Panels that are on their way to the last cache.
    static constexpr int ahead = 3;

    QUERN_DEVICE void request(const GemmBlock& block, int column, int distance) const {
        if (column + distance * panel_columns < block.end_column && 128 * lane_index() < bytes_)
            prefetch(panel_ + distance * bytes_ + 128 * lane_index());
    }

    int bytes_;
    const std::byte* panel_;
};

/// `sum(i)` is a lane's sum i, in tiles of the warp's channels by 8 rows.
template <int rows, int threads, class Sum>
QUERN_DEVICE void store_panel_sums(const GemmBlock& block, Sum sum, GemmResults<rows, threads>& results) {
    const TensorType type = block.matrix.type;
    const float unit = type == TensorType::bf16 ? 2 : is_float_type(type) ? 1 : Panel<TensorType::q4_0>::unit;
    QUERN_UNROLL
    for (int i = 0; i < rows / 2; ++i)
        results.values[Mma<Nvidia>::column(i)][tile_rows * warp_index() + Mma<Nvidia>::row(i)] = to_bf16(sum(i) * unit);
    results.store(block, 0);
}

}  // namespace quern::gpu::kernels
