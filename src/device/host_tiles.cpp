#include "device/host_tiles.h"

#include <algorithm>
#include <cstring>

#include "formats/block_dispatch.h"

namespace quern::host_tiles {
namespace {

template <class T>
void put(std::byte* lines, int line, int row, T value) {
    std::memcpy(lines + (size_t{1} * line * tile_rows + row) * sizeof value, &value, sizeof value);
}

template <int width>
void pack_plane(const uint8_t* codes, int from_bit, std::byte* lines, int row) {
    for (int line = 0; line < width; ++line) {
        uint32_t lane = 0;
        for (int i = 0; i < 8 / width; ++i) {
            uint32_t step = 0;
            std::memcpy(&step, &codes[4 * (line * 8 / width + i)], sizeof step);
            lane |= (step >> from_bit & ((1U << width) - 1) * 0x01010101U) << (i * width);
        }
        put(lines, line, row, lane);
    }
}

template <class Layout>
void pack_block(const uint8_t* block, int row, std::byte* destination) {
    using Format = TileFormat<Layout>;
    constexpr blocks::Shape shape = Layout::shape;
    blocks::Fields fields;
    blocks::unpack<Layout>(block, fields);
    for (int first = 0; first < shape.values; first += 32) {
        std::byte* lines = destination + first / 32 * Format::code_bits * line_bytes;
        pack_plane<Format::low_bits>(&fields.codes[first], 0, lines, row);
        if constexpr (Format::high_bits > 0) {
            pack_plane<Format::high_bits>(&fields.codes[first], Format::low_bits, lines + Format::low_bits * line_bytes,
                                          row);
        }
    }
    put(destination + Format::scales_at, 0, row, fields.scale);
    if (shape.has_minimum) put(destination + Format::scales_at, 1, row, fields.minimum);
    uint64_t pending = 0;
    for (int i = 0, bits = 0, line = 0; i < Format::kinds * shape.groups() && Format::factor_bits > 0; ++i) {
        pending |= uint64_t{i < shape.groups() ? fields.group_scales[i] : fields.group_minimums[i - shape.groups()]}
                   << bits;
        bits += Format::factor_bits;
        if (bits < 32) continue;
        put(destination + Format::factors_at, line++, row, static_cast<uint32_t>(pending));
        pending >>= 32;
        bits -= 32;
    }
}

void pack_table_rows(const PackedMatrix& matrix, const std::byte* source, int32_t rows, std::byte* destination) {
    const tables::Format format = tables::format_of(matrix.type);
    const int lines = format.lines();
    const uint64_t row_bytes = stored_bytes(matrix.type, matrix.columns);
    for (int32_t first = 0; first < matrix.columns; first += 256, destination += format.block_bytes(tile_rows)) {
        for (int32_t row = 0; row < rows; ++row) {
            const auto block = tables::read_row_block(matrix.type, source + row * row_bytes, matrix.columns, first);
            for (int run = 0; run < 8; ++run) {
                for (int i = 0; i < lines; ++i) put(destination, run * lines + i, row, block.lines[run][i]);
            }
            for (int i = 0; i < format.units(); ++i) put(destination, 16 * lines + i, row, block.units[i]);
        }
        if (format.factor == tables::Factor::e4m3)
            std::memcpy(destination + ptrdiff_t{tile_rows} * format.row_bytes(), &matrix.scale, sizeof(float));
    }
}

template <class T>
void pack_floats(const std::byte* source, int32_t rows, int32_t columns, std::byte* destination) {
    for (int32_t column = 0; column < columns; ++column) {
        for (int32_t row = 0; row < rows; ++row) {
            T value;
            std::memcpy(&value, source + (size_t{1} * row * columns + column) * sizeof value, sizeof value);
            put(destination, column, row, value);
        }
    }
}

}  // namespace

void pack_tile(const PackedMatrix& matrix, int32_t tile, std::span<const std::byte> stored, std::byte* destination) {
    const int32_t rows = std::min(tile_rows, matrix.rows - tile * tile_rows);
    const std::byte* source = &stored[stored_bytes(matrix.type, matrix.columns) * tile * tile_rows];
    if (rows < tile_rows) std::memset(destination, 0, matrix.tile_bytes());
    if (matrix.type == TensorType::f32) return pack_floats<uint32_t>(source, rows, matrix.columns, destination);
    if (is_table_type(matrix.type)) return pack_table_rows(matrix, source, rows, destination);
    if (is_float_type(matrix.type)) return pack_floats<uint16_t>(source, rows, matrix.columns, destination);
    blocks::with_layout(matrix.type, [&]<class Layout>(Layout) {
        constexpr size_t block_bytes = TileFormat<Layout>::bytes / tile_rows;
        const size_t count = matrix.columns / Layout::shape.values;
        for (size_t block = 0; block < count; ++block) {
            for (int32_t row = 0; row < rows; ++row) {
                pack_block<Layout>(reinterpret_cast<const uint8_t*>(source) + (row * count + block) * block_bytes, row,
                                   destination + block * block_bytes * tile_rows);
            }
        }
    });
}

}  // namespace quern::host_tiles
