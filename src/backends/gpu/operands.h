#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/batch.h"
#include "formats/table_runs.h"

/// The kernels' operands as device pointers, and their layouts. Plain C++, for the host and the kernels alike.
namespace quern::gpu {

inline constexpr int32_t warp_lanes = 32;

/// Weights are stored either as on the host (device/host_tiles.h), or in panels of 16 rows by 256 columns
/// (kernels/panels/panel.h). Either way a GEMV gives each block a tile of 16 rows.
inline constexpr int32_t tile_rows = 16;
inline constexpr int32_t panel_columns = 256;

constexpr int32_t panel_bytes(TensorType type) {
    if (is_table_type(type)) return tables::format_of(type).block_bytes(tile_rows);
    return static_cast<int32_t>(tile_rows * stored_bytes(type, panel_columns));
}

struct PackedMatrix {
    const std::byte* data = nullptr;
    TensorType type = TensorType::f32;
    int32_t rows = 0;
    int32_t columns = 0;

    const tables::Tables* tables = nullptr;  ///< the device's copy
    /// In pinned memory, as host tiles. Only a GEMM takes such a matrix.
    bool on_host = false;

    constexpr int32_t tiles() const { return ceil_div(rows, tile_rows); }
    constexpr int32_t panels() const { return ceil_div(columns, panel_columns); }
    /// Without padding.
    constexpr uint64_t bytes() const { return rows * stored_bytes(type, columns); }
};

struct Batch {
    const BatchCounts* counts = nullptr;
    const BatchSpan* spans = nullptr;
    const BatchRow* rows = nullptr;
    const int32_t* output_rows = nullptr;
    const int32_t* page_tables = nullptr;
    int32_t pages_per_slot = 0;
    BatchShape shape;
};

/// 32 activations as 8-bit integers. Each half has its own scale, so that an outlier coarsens only 15 neighbours.
struct alignas(16) QuantisedRun {
    uint32_t codes[8];
    float scales[2];
    float totals[2];  ///< each half's sum, as its codes give it
};

/// The input of a matrix product, in bf16 and row-major. A small batch's format depends on the weights' layout:
/// for panels, each group of 8 rows is in the order in which lanes read it; for host tiles, there is an 8-bit copy.
///
/// In a small batch, RMS norm is split between two GEMVs, which saves a launch. The first multiplies by the norm's
/// weights and stores a sum of squares for every 16 columns. The second divides by the root mean square. Between the
/// two, the norm is called half done.
struct InputRows {
    uint16_t* values = nullptr;
    int32_t width = 0;
    bool in_lane_order = false;
    QuantisedRun* runs = nullptr;  ///< [rows][width / 32]
    float* squares = nullptr;      ///< [rows][width / 16], if the norm is half done
    float epsilon = 0;

    /// Runs of 8 columns that start at a multiple of 8 are contiguous.
    constexpr int64_t offset(int32_t row, int32_t column) const {
        if (!in_lane_order) return int64_t{row} * width + column;
        const int32_t panel = row / 8 * ceil_div(width, panel_columns) + column / panel_columns;
        return ((panel * 8 + column % 64 / 8) * warp_lanes + row % 8 * 4 + column % panel_columns / 64) * 8 +
               column % 8;
    }

    // A small batch's buffer holds the values, then the runs, and then the squares.
    static constexpr uint64_t runs_at(int32_t rows, int32_t width) {
        return uint64_t{2} * round_up(rows, 8) * round_up(width, panel_columns);
    }
    static constexpr uint64_t squares_at(int32_t rows, int32_t width) {
        return runs_at(rows, width) + sizeof(QuantisedRun) * rows * (width / 32);
    }
};

/// The output of a matrix product: f32 in a small batch, and otherwise bf16.
struct OutputRows {
    std::byte* values = nullptr;
    int32_t width = 0;
    int32_t stride = 0;
    bool small_batch = false;

    static constexpr int32_t stride_of(int32_t width) { return round_up(width, 64); }
};

struct RmsNorm {
    const float* weight = nullptr;
    float epsilon = 0;
};

}  // namespace quern::gpu
