// From GGUF's blocks to the panels of panel.h, one warp for each panel. This runs once, so it is plain and not quick.

#include "backends/gpu/kernels/panels/panel.h"

namespace quern::gpu {
namespace kernels {

/// A cursor for blocks::Layout that reads just one field: the one at byte `wanted` of blocks::Fields.
struct FieldPicker {
    const uint8_t* block;
    const blocks::Fields* fields;
    int wanted;
    uint32_t* value;

    constexpr int index_from(const void* first) const {
        return wanted - static_cast<int>(static_cast<const char*>(first) -
                                         static_cast<const char*>(static_cast<const void*>(fields)));
    }

    constexpr void half(int offset, const uint16_t& field) const {
        if (index_from(&field) == 0) *value = block[offset] | block[offset + 1] << 8;
    }

    template <blocks::BitPlane plane>
    constexpr void bits(const uint8_t* first) const {
        const int index = index_from(first);
        if (index < 0 || index >= plane.count) return;
        const int position = plane.shift + index / plane.run * plane.width;
        const uint32_t byte = block[plane.offset + position / 8 * plane.run + index % plane.run];
        *value |= (byte >> position % 8 & ((1U << plane.width) - 1)) << plane.from;
    }

    template <int count>
    constexpr void signed_bytes(int offset, const uint8_t* first) const {
        const int index = index_from(first);
        if (index >= 0 && index < count) *value = block[offset + index] ^ 0x80U;
    }
};

struct Repack {
    const std::byte* stored;
    PackedMatrix matrix;

    QUERN_DEVICE int row_of(int side) const { return block_y() * tile_rows + lane_index() / 4 + 8 * side; }
    QUERN_DEVICE int first_column() const { return block_x() * panel_columns + lane_index() % 4 * 64; }

    template <TensorType type>
    QUERN_DEVICE void copy_floats(std::byte* panel) const {
        constexpr int value_bytes = type == TensorType::f32 ? 4 : 2;
        constexpr int loads = value_bytes / 2;
        QUERN_ROLLED
        for (int i = 0; i < 16 * loads; ++i) {
            const int row = row_of(i / loads % 2);
            const int column = first_column() + i / loads / 2 * 8 + i % loads * 4;
            Words<4> values{};
            if (row < matrix.rows && column < matrix.columns) {
                values = view<Words<4>>(stored + (int64_t{row} * matrix.columns + column) * value_bytes);
            }
            (&view<Words<4>>(panel))[i * warp_lanes + lane_index()] = values;
        }
    }

    template <class Format>
    QUERN_DEVICE static void put_code(uint32_t* words, int pair, int half, uint32_t code) {
        if (pair < Format::whole_pairs) {
            words[pair / Format::pairs_in_word] |= code
                                                   << (pair % Format::pairs_in_word * Format::code_bits + 16 * half);
        } else if constexpr (Format::spare_bits > 0) {
            for (int bit = 0; bit < Format::code_bits; ++bit) {
                const int position = (pair - Format::whole_pairs) * Format::code_bits + bit;
                const int place = 16 - Format::spare_bits + position % Format::spare_bits + 16 * half;
                words[position / Format::spare_bits] |= (code >> bit & 1U) << place;
            }
        }
    }

    template <class Format>
    QUERN_DEVICE static void put_factor(uint32_t* words, int index, uint32_t factor) {
        const int position = index * Format::factor_bits;
        words[position / 32] |= factor << position % 32;
        if (position % 32 + Format::factor_bits > 32) words[position / 32 + 1] |= factor >> (32 - position % 32);
    }

    template <TensorType type>
    QUERN_DEVICE void pack_blocks(std::byte* panel) const {
        using Format = PanelFormat<type>;
        uint32_t codes[Format::code_words] = {};
        uint32_t factors[4] = {};
        uint32_t row_scales[2] = {};
        QUERN_ROLLED
        for (int group = 0; group < Format::groups; ++group) {
            const int side = group % 2;
            const int first = group / 2 * Format::group_values;
            const int column = first_column() + first;
            // Padding has scales of zero.
            if (row_of(side) >= matrix.rows || column >= matrix.columns) continue;
            const int64_t block = (int64_t{row_of(side)} * matrix.columns + column) / Format::block_values;
            const auto field = [&](size_t offset, int index = 0) {
                blocks::Fields fields;
                uint32_t value = 0;
                const FieldPicker picker{&view<uint8_t>(stored + block * Format::block_bytes), &fields,
                                         static_cast<int>(offset) + index, &value};
                Format::Layout::transfer(picker, fields);
                return value;
            };
            const uint32_t scale = field(offsetof(blocks::Fields, scale));
            const uint32_t minimum = field(offsetof(blocks::Fields, minimum));
            const int start = column % Format::block_values;
            QUERN_ROLLED
            for (int i = 0; i < Format::group_values; ++i) {
                const int pair = Format::pair_index(side, (first + i) / 8, i % 8 / 2);
                put_code<Format>(codes, pair, i % 2, field(offsetof(blocks::Fields, codes), start + i));
            }
            const int group_index = start / Format::group_values;
            put_factor<Format>(factors, group,
                               Format::two_levels ? field(offsetof(blocks::Fields, group_scales), group_index) : scale);
            if (Format::has_minimum) {
                put_factor<Format>(
                    factors, Format::groups + group,
                    Format::two_levels ? field(offsetof(blocks::Fields, group_minimums), group_index) : minimum);
            }
            row_scales[0] |= scale << (16 * side);
            row_scales[1] |= minimum << (16 * side);
        }

        const int lane = lane_index();
        for (int i = 0; i < Format::code_words; ++i)
            (&view<uint32_t>(panel))[(i / 4 * warp_lanes + lane) * 4 + i % 4] = codes[i];
        uint32_t* factor_words = &view<uint32_t>(panel + Format::factors_at);
        constexpr int whole_words = Format::factor_bytes / 4;
        for (int i = 0; i < whole_words; ++i) factor_words[lane * whole_words + i] = factors[i];
        if (Format::factor_bytes == 6)
            (&view<uint16_t>(factor_words + warp_lanes))[lane] = static_cast<uint16_t>(factors[1]);
        if (Format::two_levels && lane % 4 == 0) {
            constexpr int count = Format::has_minimum ? 2 : 1;
            for (int i = 0; i < count; ++i)
                (&view<uint32_t>(panel + Format::row_scales_at))[lane / 4 * count + i] = row_scales[i];
        }
    }

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        with_type(matrix.type, [&](auto tag) {
            constexpr TensorType type = decltype(tag)::type;
            const int64_t index = int64_t{block_y()} * matrix.panels() + block_x();
            constexpr int bytes = panel_bytes(type);
            [[maybe_unused]] std::byte* panel = const_cast<std::byte*>(matrix.data) + index * bytes;
            if constexpr (is_float_type(type)) {
                copy_floats<type>(panel);
            } else if constexpr (!is_table_type(type)) {
                pack_blocks<type>(panel);
            }
        });
    }
};

}  // namespace kernels

Launch panel_repack(const std::byte* stored, const PackedMatrix& destination) {
    return launch("repack", kernels::Repack{stored, destination}, {destination.panels(), destination.tiles()},
                  warp_lanes);
}

}  // namespace quern::gpu
