// Where GGUF keeps the bits of each table type.

#include "formats/table_runs.h"
#include "base/fail.h"

#include <array>
#include <cstring>

namespace quern::tables {
namespace {

using Bytes = const uint8_t*;
using Bits = Run<uint32_t>;

constexpr Tables with_values(Tables tables) {
    for (int set = 0; set < Tables::value_sets; ++set) {
        for (int code = 0; code < 16; ++code) tables.values[set][code] = value_table[set][code];
        for (int byte = 0; byte < 256; ++byte) {
            tables.pairs[set][byte] = static_cast<uint8_t>(tables.values[set][byte % 16]) |
                                      static_cast<uint8_t>(tables.values[set][byte / 16]) << 16;
        }
    }
    return tables;
}

/// Bit c of a byte, at the lowest bit of column c's nibble.
constexpr auto spread = [] {
    std::array<uint32_t, 256> words{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
        for (int column = 0; column < 8; ++column)
            words[byte] |= (byte >> column & 1U) << (column % 4 * 8 + column / 4 * 4);
    }
    return words;
}();

template <class T = uint32_t>
uint32_t at(Bytes bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

/// Four fields of `width` bits, `stride` apart, become one for each word.
uint32_t bit_line(uint32_t fields, int stride = 8, int width = 8) {
    uint32_t line = 0;
    for (int word = 0; word < 4; ++word) line |= spread[fields >> (word * stride) & ((1U << width) - 1)] << word;
    return line;
}

uint32_t gather(uint32_t fields, int stride, int width, int count) {
    uint32_t joined = 0;
    for (int i = 0; i < count; ++i) joined |= (fields >> (i * stride) & ((1U << width) - 1)) << (i * width);
    return joined;
}

/// Of 8 bytes.
uint32_t nibbles(Bytes bytes, int shift) {
    return (at(bytes) >> shift & 0x0f0f0f0fU) | (at(bytes + 4) >> shift & 0x0f0f0f0fU) << 4;
}

Bits nibble_run(Bytes codes, uint32_t extra, uint32_t scale) {
    return {{nibbles(codes, 0), nibbles(codes + 8, 0), nibbles(codes, 4), nibbles(codes + 8, 4)}, extra, scale};
}

/// `step(s)` has the codes of columns 4s to 4s + 3 in its bytes.
Bits crumb_run(Bytes scale, const auto& step) {
    Bits run{.scale = at<uint16_t>(scale)};
    for (int s = 0; s < 8; ++s) run.lines[s / 4] |= (step(s) & 0x03030303U) << (s % 2 * 4 + s / 2 % 2 * 2);
    return run;
}

Bits packed_crumb_run(Bytes block, ptrdiff_t part) {
    return crumb_run(block, [&](int s) {
        const uint32_t byte = block[2 + 8 * part + s];
        return byte | byte << 6 | byte << 12 | byte << 18;
    });
}

/// A byte is a fraction of 256 in base 3.
uint32_t ternary_digits(Bytes block, ptrdiff_t column) {
    constexpr uint8_t powers[]{1, 3, 9, 27, 81};
    const ptrdiff_t first = column < 160 ? 0 : column < 240 ? 160 : 240;
    const ptrdiff_t width = column < 160 ? 32 : column < 240 ? 16 : 4;
    Bytes bytes = block + first / 5 + (column - first) % width;
    uint32_t digits = 0;
    for (int i = 0; i < 4; ++i) digits |= (bytes[i] * powers[(column - first) / width] & 0xffU) * 3 >> 8 << (8 * i);
    return digits;
}

/// Four times seven signs, and then a factor.
uint32_t even_signs(uint32_t word) {
    return bit_line(word, 7, 7) | (word & 0xf0000000U);
}

Bits iq2_xs_run(Bytes block, ptrdiff_t part) {
    Bits run{.scale = at<uint16_t>(block)};
    uint32_t extra = block[66 + part];
    for (ptrdiff_t word = 0; word < 4; ++word) {
        const uint32_t field = at<uint16_t>(block + 2 + 8 * part + 2 * word);
        run.lines[0] |= (field & 0xffU) << (8 * word);
        run.lines[1] |= spread[field >> 9] << word;
        extra |= (field >> 8 & 1U) << (8 + word);
    }
    run.lines[1] |= extra << 28;
    run.extra = extra >> 4;
    return run;
}

/// Its f16 scale is spread over the top nibbles of four words.
Bits iq1_m_run(Bytes block, ptrdiff_t part) {
    const uint32_t highs = at<uint16_t>(block + 32 + 2 * part);
    const uint32_t factors = at<uint16_t>(block + 48 + part / 2 * 2) >> (part % 2 * 6) & 63U;
    return {{at(block + 4 * part)},
            factors | gather(highs, 4, 3, 4) << 6 | gather(highs >> 3, 4, 1, 4) << 18,
            gather(at(block + 48) >> 12, 16, 4, 2) | gather(at(block + 52) >> 12, 16, 4, 2) << 8};
}

Bits block_run(TensorType type, Bytes block, ptrdiff_t part) {
    const uint32_t scale = at<uint16_t>(block);
    const auto nibble = [&](int first) { return block[first + part / 2] >> (part % 2 * 4) & 15U; };
    switch (type) {
        case TensorType::iq4_nl:
            return nibble_run(block + 2, 0, scale);
        case TensorType::iq4_xs:
            return nibble_run(block + 8 + 16 * part, nibble(4) | (at<uint16_t>(block + 2) >> (2 * part) & 3U) << 4,
                              scale);
        case TensorType::mxfp4:
            return nibble_run(block + 1, block[0], 0);
        case TensorType::nvfp4: {
            Bytes codes = block + 4 + 16 * part;
            const auto factor = [&](int half) {
                return block[2 * part + half] == 0x7f ? 0 : block[2 * part + half] & 0x7fU;
            };
            return {{nibbles(codes, 0), nibbles(codes, 4), nibbles(codes + 8, 0), nibbles(codes + 8, 4)},
                    factor(0) | factor(1) << 8,
                    0};
        }
        case TensorType::iq2_xxs:
            return {{at(block + 2 + 8 * part), even_signs(at(block + 6 + 8 * part))}, 0, scale};
        case TensorType::iq2_xs:
            return iq2_xs_run(block, part);
        case TensorType::iq2_s:
            return {{at(block + 2 + 4 * part), bit_line(at(block + 34 + 4 * part))},
                    block[74 + part] | uint32_t{block[66 + part]} << 8,
                    scale};
        case TensorType::iq3_xxs:
            return {
                {at(block + 2 + 8 * part), at(block + 6 + 8 * part), even_signs(at(block + 66 + 4 * part))}, 0, scale};
        case TensorType::iq3_s:
            return {{at(block + 2 + 8 * part), at(block + 6 + 8 * part), bit_line(at(block + 74 + 4 * part))},
                    nibble(106) | uint32_t{block[66 + part]} << 4,
                    scale};
        case TensorType::iq1_s: {
            const uint32_t highs = at<uint16_t>(block + 34 + 2 * part);
            return {{at(block + 2 + 4 * part)}, (highs >> 12 & 7U) | (highs & 0xfffU) << 3 | (highs & 0x8000U), scale};
        }
        case TensorType::iq1_m:
            return iq1_m_run(block, part);
        case TensorType::q1_0:
            return {{bit_line(at(block + 2 + 4 * part))}, 0, scale};
        case TensorType::tq1_0:
            return crumb_run(block + 52, [&](ptrdiff_t s) { return ternary_digits(block, 32 * part + 4 * s); });
        case TensorType::tq2_0:
            return crumb_run(block + 64,
                             [&](ptrdiff_t s) { return at(block + part / 4 * 32 + 4 * s) >> (part % 4 * 2); });
        case TensorType::q2_0:
        case TensorType::pq2_0:
            return packed_crumb_run(block, part);
        default:
            fail("{} is not a table type", type_info(type).name);
    }
}

Bits run_of(const TensorTypeInfo& info, const std::byte* row, int64_t index) {
    const int64_t parts = info.block_values / 32;
    return block_run(info.type, reinterpret_cast<Bytes>(row) + index / parts * info.block_bytes, index % parts);
}

}  // namespace

// In value_table, FP4's values are doubled to be whole. IQ1's are eight times a codebook's -1, 0 or 1, plus or minus
// one.
constinit const Tables shared_tables = with_values({.codebooks = {
#include "formats/codebooks.inc"
                                                    }});

Run<uint32_t> read_run(TensorType type, const std::byte* row, int64_t index) {
    return run_of(type_info(type), row, index);
}

RowBlock read_row_block(TensorType type, const std::byte* row, int32_t columns, int32_t first_column) {
    const Format format = format_of(type);
    const TensorTypeInfo info = type_info(type);
    RowBlock block{};
    for (int index = 0; index < 8 && first_column + 32 * index < columns; ++index) {
        const Bits run = run_of(info, row, first_column / 32 + index);
        std::memcpy(block.lines[index], run.lines, sizeof run.lines);
        if (format.scales > 0) block.units[index * format.scales / 8] = static_cast<uint16_t>(run.scale);
        const int position = index * format.extra_bits();
        uint64_t bits = uint64_t{run.extra} << position % 16;
        for (int unit = format.scales + position / 16; bits != 0; bits >>= 16) block.units[unit++] |= bits & 0xffffU;
    }
    return block;
}

}  // namespace quern::tables
