#pragma once

#include <array>
#include <cstdint>

#include "device/memory.h"

/// The layout of attention's cache. It is the same on every back end, so a page can be copied, stored and restored
/// as bytes.
///
/// A page holds `page_tokens` tokens of one layer: for each KV head, a tile of keys and then a tile of values. A tile
/// is up to four planes, each ordered by token and then by channel:
///
///   codes      f32, f16, bf16: the values. q8_0: signed bytes. Others: the low four bits of each code, eight to a
///              little-endian word, with channel i of the eight in nibble i / 2 + 4 * (i % 2).
///   high bits  q5_0, q5_1: a word for each 32 channels, with the fifth bit of channel i at bit i / 2 + 16 * (i % 2).
///   scales     quantised types: an f16 d for each 32 channels.
///   minima     q4_1, q5_1: an f16 m for each 32 channels.
///
/// With b bits to a code, 32 channels x are stored as follows. Codes come from the f32 scale, before it is rounded.
///
///   q8_0        d = max |x| / 127                                   code = rint(x / d)              x = d code
///   q4_0, q5_0  d = (the x of largest magnitude) / -2^(b-1)         code = min(2^b - 1, rint(x / d) + 2^(b-1))
///                                                                                       x = d (code - 2^(b-1))
///   q4_1, q5_1  d = (max x - min x) / (2^b - 1), m = min x          code = rint((x - m) / d)        x = d code + m
///
/// Tokens past the end of a sequence hold garbage, NaN included.
namespace quern {

inline constexpr int32_t page_tokens = 64;
inline constexpr int32_t kv_block_values = 32;

/// The types that a cache may have.
inline constexpr std::array kv_types{TensorType::f32,  TensorType::f16,  TensorType::bf16, TensorType::q8_0,
                                     TensorType::q5_1, TensorType::q5_0, TensorType::q4_1, TensorType::q4_0};

constexpr bool is_kv_type(TensorType type) {
    for (const TensorType known : kv_types) {
        if (known == type) return true;
    }
    return false;
}

/// Byte offsets of a tile's planes. An absent plane is empty.
struct KvTileLayout {
    int32_t code_row_bytes;
    int32_t high_bits;
    int32_t scales;
    int32_t minima;
    int32_t bytes;
};

constexpr KvTileLayout kv_tile_layout(TensorType type, int32_t head_size) {
    const bool quantised = type_info(type).block_values > 1;
    const bool five_bits = type == TensorType::q5_0 || type == TensorType::q5_1;
    const bool has_minima = type == TensorType::q4_1 || type == TensorType::q5_1;
    const int32_t blocks = page_tokens * head_size / kv_block_values;
    KvTileLayout layout{};
    if (quantised) {
        layout.code_row_bytes = type == TensorType::q8_0 ? head_size : head_size / 2;
    } else {
        layout.code_row_bytes = head_size * type_info(type).block_bytes;
    }
    layout.high_bits = page_tokens * layout.code_row_bytes;
    layout.scales = layout.high_bits + (five_bits ? 4 * blocks : 0);
    layout.minima = layout.scales + (quantised ? 2 * blocks : 0);
    layout.bytes = layout.minima + (has_minima ? 2 * blocks : 0);
    return layout;
}

/// One layer's pool of pages.
struct KvCache {
    Address pages;
    TensorType key_type = TensorType::f16;
    TensorType value_type = TensorType::f16;
    int32_t heads = 0;
    int32_t head_size = 0;  ///< 64, 96, 128, 256 or 512
    /// Optional: the page tables of its cache group, which replace BatchTables::page_tables and have their shape.
    Address page_tables;

    constexpr int32_t key_tile_bytes() const { return kv_tile_layout(key_type, head_size).bytes; }
    constexpr int32_t head_bytes() const { return key_tile_bytes() + kv_tile_layout(value_type, head_size).bytes; }
    constexpr uint64_t page_bytes() const { return uint64_t{1} * heads * head_bytes(); }

    /// Quantised keys and values are stored after a Walsh-Hadamard rotation, H[a, b] = (-1)^popcount(a & b) / sqrt(n),
    /// of each run of n channels, which spreads outliers. These give n; 1 means no rotation.
    constexpr int32_t key_rotation() const { return type_info(key_type).block_values > 1 ? head_size & -head_size : 1; }
    constexpr int32_t value_rotation() const {
        if (type_info(value_type).block_values == 1) return 1;
        return head_size % 64 == 0 ? 64 : 32;
    }
};

}  // namespace quern
