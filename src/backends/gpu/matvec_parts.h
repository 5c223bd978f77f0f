#pragma once

#include <vector>

#include "backends/gpu/kernels.h"

/// How a GEMV is shared out among launches, blocks and threads.
///
/// A row's sum must not depend on its batch, so every GEMV of host tiles adds in one order. Run r of 32 columns belongs
/// to split r % splits, which adds its runs in turn. Eight neighbouring splits (or a narrower team's) are added as a
/// tree, and those trees in turn. A run's own sums are integers, and so the same from lanes as from a matrix unit.
namespace quern::gpu {

/// Up to here, lanes beat a matrix unit on an H100, since a tile costs the same however few of its rows are there.
inline constexpr int32_t most_lane_rows = 4;

/// The matrices whose sums meet in one result: an activation takes a gate's and an up matrix's.
constexpr int32_t paired_matrices(const Matvec& product) {
    return product.ending == Matvec::Ending::activate ? product.count : 1;
}

/// A few rows of floats are many times the bytes of a quantised tile, and their blocks would finish last if they were
/// as wide as the others.
constexpr bool has_few_floats(const PackedMatrix& matrix) {
    return is_float_type(matrix.type) && matrix.rows <= 64;
}

/// The channels of a block that multiplies in lanes. Experts of different types share one grid, so theirs are all
/// alike.
constexpr int32_t lane_channels(const PackedMatrix& matrix, const Matvec& product) {
    return has_few_floats(matrix) && product.ending == Matvec::Ending::store && !product.routed() ? 4 : tile_rows;
}

/// Under four bits for a weight, a run brings few bytes for its instructions. Such a product needs more
/// warps, which on Vulkan are worth more than fetching ahead.
constexpr bool has_small_runs(const Matvec& product) {
    return stored_bytes(product.matrices[0].type, 256) < 128;
}

/// A product with its matrices in the order of its blocks.
struct OrderedMatvec : Matvec {
    int32_t first_channels[op::max_joined_matrices] = {};  ///< of each, in the output

    /// The last matrices go first: they are the small ones, which may be f32 and would otherwise finish long after the
    /// rest.
    explicit OrderedMatvec(const Matvec& product);

    /// Of weights that it reads.
    double bytes() const;
};

/// One launch of a product of host tiles. The matrices that another launch takes have no rows here.
struct MatvecPart {
    OrderedMatvec product;
    bool in_unit = false;
    /// For warps of 32 lanes. In lanes, four threads take a split.
    int32_t splits = 0;

    /// Along the channels, of which a block in the unit takes `unit_channels`.
    int32_t blocks(int32_t unit_channels = tile_rows) const;
};

/// With `has_unit`, that unit takes the quantised matrices of more rows than a block of lanes has.
std::vector<MatvecPart> matvec_parts(const Matvec& product, const DeviceTraits& traits, bool has_unit);

}  // namespace quern::gpu
