#include "backends/gpu/layouts.h"

#include <cstring>

#include "base/parallel.h"
#include "device/host_tiles.h"

namespace quern::gpu {
namespace {

void pack_table_panels(const Matrix& matrix, int32_t tile, std::span<const std::byte> stored, std::byte* panel) {
    const tables::Format format = tables::format_of(matrix.type);
    const uint64_t row_bytes = stored_bytes(matrix.type, matrix.columns);
    const ptrdiff_t lines = format.lines();
    for (int32_t first = 0; first < matrix.columns; first += panel_columns, panel += format.block_bytes(tile_rows)) {
        for (ptrdiff_t row = 0; row < tile_rows; ++row) {
            const int64_t matrix_row = int64_t{tile} * tile_rows + row;
            const auto block =
                matrix_row < matrix.rows
                    ? tables::read_row_block(matrix.type, &stored[matrix_row * row_bytes], matrix.columns, first)
                    : tables::RowBlock{};
            for (ptrdiff_t run = 0; run < 8; ++run) {
                for (ptrdiff_t i = 0; i < lines; ++i)
                    std::memcpy(panel + 512 * i + 64 * (row % 8) + 8 * run + 4 * (row / 8), &block.lines[run][i], 4);
            }
            for (ptrdiff_t i = 0; i < format.units(); ++i)
                std::memcpy(panel + 512 * lines + 32 * i + 4 * (row % 8) + 2 * (row / 8), &block.units[i], 2);
        }
        if (format.factor == tables::Factor::e4m3)
            std::memcpy(panel + ptrdiff_t{tile_rows} * format.row_bytes(), &matrix.scale, sizeof(float));
    }
}

}  // namespace

uint64_t packed_bytes(TensorType type, int32_t rows, int32_t columns, bool in_panels) {
    if (!in_panels) return host_tiles::PackedMatrix{nullptr, type, rows, columns}.bytes();
    return uint64_t{1} * ceil_div(rows, tile_rows) * ceil_div(columns, panel_columns) * panel_bytes(type);
}

PackedMatrix rows_of(PackedMatrix matrix, int32_t first, int32_t count, bool in_panels) {
    if (matrix.data != nullptr)
        matrix.data += packed_bytes(matrix.type, first, matrix.columns, in_panels && !matrix.on_host);
    matrix.rows = count;
    return matrix;
}

void pack_on_host(const Matrix& matrix, std::span<const std::byte> stored, bool in_panels, std::byte* destination) {
    const int32_t together = in_panels ? tile_rows : host_tiles::tile_rows;
    const uint64_t bytes = packed_bytes(matrix.type, together, matrix.columns, in_panels);
    const host_tiles::PackedMatrix tiled{nullptr, matrix.type, matrix.rows, matrix.columns, matrix.scale};
    parallel_for(ceil_div(matrix.rows, together), 0, [&](int64_t tile) {
        if (in_panels) return pack_table_panels(matrix, static_cast<int32_t>(tile), stored, destination + tile * bytes);
        pack_tile(tiled, static_cast<int32_t>(tile), stored, destination + tile * bytes);
    });
}

}  // namespace quern::gpu
