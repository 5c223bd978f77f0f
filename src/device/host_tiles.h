#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "formats/block_layout.h"
#include "formats/table_runs.h"

/// The layout of weights on the host, which is the same for every instruction set, and on GPUs that multiply them in
/// integers.
///
/// A tile is 32 rows, and each row is one 32-bit lane of a line of 128 bytes, so a product needs no sums across lanes.
/// A float tile is each column's 32 values in turn. A quantised tile is its GGUF blocks in turn, with the same bits:
///
///   codes    for every 32 columns, a line for each bit of a code. A lane's bytes are 4 neighbouring columns, a step.
///            Codes are cut into planes of 8, 4, 2 or 1 bits, and a plane of w bits holds 8 / w steps in each line.
///   scales   an f16 for each row, and then the minima if there are any
///   factors  (blocks of 256 only) each row's group scales and then its group minima, as a string of bits in its lane
///
/// A table type has blocks of 256 columns: its runs' lines, and then each of its units for the 32 rows.
namespace quern::host_tiles {

inline constexpr int32_t tile_rows = 32;
inline constexpr int32_t line_bytes = 4 * tile_rows;

struct PackedMatrix {
    const std::byte* data = nullptr;
    TensorType type = TensorType::f32;
    int32_t rows = 0;
    int32_t columns = 0;

    float scale = 1;

    int32_t tiles() const { return ceil_div(rows, tile_rows); }
    uint64_t tile_bytes() const {
        if (!is_table_type(type)) return tile_rows * stored_bytes(type, columns);
        return uint64_t{1} * ceil_div(columns, 256) * tables::format_of(type).block_bytes(tile_rows);
    }
    uint64_t bytes() const { return tiles() * tile_bytes(); }
};

template <class Layout>
struct TileFormat {
    static constexpr blocks::Shape shape = Layout::shape;
    static constexpr int code_bits = std::bit_width(static_cast<unsigned>(shape.code_levels) - 1);
    static constexpr int low_bits = std::bit_floor(static_cast<unsigned>(code_bits));
    static constexpr int high_bits = code_bits - low_bits;
    static constexpr int factor_bits = shape.groups() > 1
                                           ? std::bit_width(static_cast<unsigned>(shape.scale_levels) - 1)
                                           : 0;
    static constexpr int kinds = shape.has_minimum ? 2 : 1;

    static constexpr int scales_at = shape.values / 32 * code_bits * line_bytes;
    static constexpr int factors_at = scales_at + kinds * 2 * tile_rows;
    static constexpr int bytes = factors_at + kinds * shape.groups() * factor_bits / 32 * line_bytes;
};

/// Writes tile `tile` of the matrix from all its rows as GGUF stores them.
void pack_tile(const PackedMatrix& matrix, int32_t tile, std::span<const std::byte> stored, std::byte* destination);

}  // namespace quern::host_tiles
