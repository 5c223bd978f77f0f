#pragma once

#include <algorithm>

#include "backends/gpu/kernels/activation.h"
#include "backends/gpu/kernels/panels/panel.h"
#include "backends/gpu/matvec_parts.h"

/// What the GEMVs of panels share, so that a row has the same bits from each. Panel p of a tile belongs to split
/// p % splits. A split adds its panels in turn, and the splits' sums are added in turn.
namespace quern::gpu::kernels {

inline constexpr int most_panel_splits = 8;

/// Of the output.
constexpr int output_tiles(const Matvec& product) {
    int tiles = 0;
    for (int i = 0; i < product.count; ++i) tiles += product.matrices[i].tiles();
    return tiles / paired_matrices(product);
}

/// They depend on the matrices alone. Measured: a split should have about four panels, and fewer only where the tiles
/// are too few to fill the device.
inline int panel_splits(const Matvec& product, const DeviceTraits& traits) {
    const int panels = product.matrices[0].panels();
    const int tiles = output_tiles(product) * paired_matrices(product) * product.choices.taken();
    const int wanted = tiles < 4 * traits.multiprocessors ? panels : ceil_div(panels, 4);
    return ceil_div(panels, ceil_div(panels, std::min(wanted, most_panel_splits / paired_matrices(product))));
}

/// Adds a panel's run for each tile of 8 rows.
template <class Decoder, int row_tiles>
QUERN_DEVICE void add_panel_run(const Decoder& decoder, int run, const Words<4> (&inputs)[row_tiles], Floats<4>* sums) {
    const Words<4> upper = decoder.run(0, run);
    const Words<4> lower = decoder.run(1, run);
    QUERN_UNROLL
    for (int i = 0; i < 4; i += 2) {
        QUERN_UNROLL
        for (int tile = 0; tile < row_tiles; ++tile) {
            Nvidia::mma<Half::bf16>(sums[tile].at, {{upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}},
                                    inputs[tile].at[i], inputs[tile].at[i + 1]);
        }
    }
}

/// One or four neighbouring channels of one row, after all splits.
template <int count>
struct PanelResults {
    int matrix;
    int row;
    int channel;
    bool present;  ///< at least the first
    float factor;  ///< finishes the input's norm
    Floats<count> sums;
    // Only one ending reads each of these.
    Floats<count> up_sums{};
    int stacked_channels = 0;  ///< of the experts above this one
    Floats<count> residual{};
    Floats<count> next_weights{};

    QUERN_DEVICE float* output(const OrderedMatvec& product) const {
        return product.output + int64_t{row} * product.output_stride + product.first_channels[matrix] + channel;
    }

    /// A whole warp calls it, and neighbouring lanes have a tile's channels.
    QUERN_DEVICE void store(const OrderedMatvec& product) const {
        Floats<count> values;
        Floats<count> ups;
        QUERN_UNROLL
        for (int i = 0; i < count; ++i) {
            values.at[i] = math::fma(sums.at[i], factor, residual.at[i]);
            // A plain product might be fused with the bias for one count and not for the other.
            ups.at[i] = math::fma(up_sums.at[i], factor, 0);
        }
        if (product.ending == Matvec::Ending::store) {
            // Joined matrices may start and end at any channel.
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) {
                if (present && channel + i < product.matrices[matrix].rows) output(product)[i] = values.at[i];
            }
        } else if (product.ending == Matvec::Ending::activate) {
            if (present) store_next(product, activated(product.activation, stacked_channels + channel, values, ups));
        } else {
            if (present) view<Floats<count>>(output(product)) = values;
            if (product.next_weight == nullptr) return;
            const float squares = squares_of_tile(values);
            if (!present) return;
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) values.at[i] *= next_weights.at[i];
            store_next(product, values);
            if (channel % tile_rows == 0)
                product.next.squares[row * product.matrices[matrix].tiles() + channel / tile_rows] = squares;
        }
    }

    /// For the lane of the tile's first channel. Either count adds them as the same tree.
    QUERN_DEVICE static float squares_of_tile(const Floats<count>& values) {
        const auto of_pair = [](float first, float second) { return math::fma(first, first, second * second); };
        if constexpr (count == 1) {
            float sum = of_pair(values.at[0], shuffle_xor(values.at[0], 1));
            QUERN_UNROLL
            for (int distance = 2; distance < tile_rows; distance *= 2) sum += shuffle_xor(sum, distance);
            return sum;
        } else {
            return sum_lanes<tile_rows / 4>(of_pair(values.at[0], values.at[1]) + of_pair(values.at[2], values.at[3]));
        }
    }

    QUERN_DEVICE void store_next(const OrderedMatvec& product, const Floats<count>& values) const {
        uint16_t* next = product.next.values + product.next.offset(row, channel);
        if constexpr (count == 1) {
            *next = to_bf16(values.at[0]);
        } else {
            view<Words<2>>(next) = narrow<Half::bf16>(values);
        }
    }
};

}  // namespace quern::gpu::kernels
