#include "device/kv_tile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/fail.h"
#include "base/half.h"

namespace quern {
namespace {

template <class T>
T get(const std::byte* plane, size_t index) {
    T value{};
    std::memcpy(&value, plane + index * sizeof(T), sizeof(T));
    return value;
}

template <class T>
void put(std::byte* plane, size_t index, T value) {
    std::memcpy(plane + index * sizeof(T), &value, sizeof(T));
}

constexpr bool has_fifth_bit(TensorType type) {
    return type == TensorType::q5_0 || type == TensorType::q5_1;
}

constexpr bool has_minimum(TensorType type) {
    return type == TensorType::q4_1 || type == TensorType::q5_1;
}

constexpr int nibble_shift(int channel) {
    return 4 * (channel % 8 / 2 + 4 * (channel % 2));
}

constexpr int fifth_bit_shift(int channel) {
    return channel / 2 + 16 * (channel % 2);
}

/// The code that stands for zero.
constexpr int zero_code(TensorType type) {
    if (type == TensorType::q4_0) return 8;
    return type == TensorType::q5_0 ? 16 : 0;
}

struct Block {
    float scale = 0;
    float minimum = 0;
    std::array<int, kv_block_values> codes{};
};

Block quantise(TensorType type, std::span<const float> values) {
    const auto smaller_magnitude = [](float a, float b) { return std::abs(a) < std::abs(b); };
    const float extreme = *std::max_element(values.begin(), values.end(), smaller_magnitude);
    const auto zero = static_cast<float>(zero_code(type));
    float lowest_code = 0;
    float highest_code = has_fifth_bit(type) ? 31 : 15;
    Block block;
    if (type == TensorType::q8_0) {
        lowest_code = -127;
        highest_code = 127;
        block.scale = std::abs(extreme) / highest_code;
    } else if (has_minimum(type)) {
        const auto [lowest, highest] = std::minmax_element(values.begin(), values.end());
        block.minimum = *lowest;
        block.scale = (*highest - *lowest) / highest_code;
    } else {
        block.scale = extreme / -zero;
    }
    for (size_t i = 0; i < values.size(); ++i) {
        const float steps = block.scale == 0 ? 0 : std::rint((values[i] - block.minimum) / block.scale);
        // The order of the arguments turns NaN into a code, which a cast may not be asked to do.
        block.codes[i] = static_cast<int>(std::min(highest_code, std::max(lowest_code, steps + zero)));
    }
    return block;
}

void store_block(TensorType type, const KvTileLayout& layout, std::byte* tile, size_t index, const Block& block) {
    put(tile + layout.scales, index, float_to_f16(block.scale));
    if (has_minimum(type)) put(tile + layout.minima, index, float_to_f16(block.minimum));
    if (type == TensorType::q8_0) {
        for (int i = 0; i < kv_block_values; ++i) {
            put(tile, index * kv_block_values + i, static_cast<int8_t>(block.codes[i]));
        }
        return;
    }
    std::array<uint32_t, kv_block_values / 8> nibbles{};
    uint32_t fifth_bits = 0;
    for (int i = 0; i < kv_block_values; ++i) {
        const auto code = static_cast<uint32_t>(block.codes[i]);
        nibbles[i / 8] |= (code & 15U) << nibble_shift(i);
        fifth_bits |= (code >> 4) << fifth_bit_shift(i);
    }
    put(tile, index, nibbles);
    if (has_fifth_bit(type)) put(tile + layout.high_bits, index, fifth_bits);
}

void load_block(TensorType type, const KvTileLayout& layout, const std::byte* tile, size_t index, float* values) {
    const float scale = f16_to_float(get<uint16_t>(tile + layout.scales, index));
    if (type == TensorType::q8_0) {
        const auto codes = get<std::array<int8_t, kv_block_values>>(tile, index);
        for (int i = 0; i < kv_block_values; ++i) values[i] = scale * static_cast<float>(codes[i]);
        return;
    }
    const float minimum = has_minimum(type) ? f16_to_float(get<uint16_t>(tile + layout.minima, index)) : 0;
    const auto nibbles = get<std::array<uint32_t, kv_block_values / 8>>(tile, index);
    const uint32_t fifth_bits = has_fifth_bit(type) ? get<uint32_t>(tile + layout.high_bits, index) : 0;
    for (int i = 0; i < kv_block_values; ++i) {
        const uint32_t code = (nibbles[i / 8] >> nibble_shift(i) & 15U) | (fifth_bits >> fifth_bit_shift(i) & 1U) << 4;
        values[i] = scale * static_cast<float>(static_cast<int>(code) - zero_code(type)) + minimum;
    }
}

}  // namespace

void require_kv_types(const KvCache& cache) {
    for (const TensorType type : {cache.key_type, cache.value_type}) {
        if (!is_kv_type(type)) fail("a KV cache cannot have the type {}", type_info(type).name);
    }
}

void store_kv_row(TensorType type, int32_t head_size, std::byte* tile, int32_t token, const float* values) {
    const size_t first = static_cast<size_t>(token) * head_size;
    if (type == TensorType::f32) {
        std::memcpy(tile + first * sizeof(float), values, head_size * sizeof(float));
    } else if (type == TensorType::f16) {
        for (int32_t i = 0; i < head_size; ++i) put(tile, first + i, float_to_f16(values[i]));
    } else if (type == TensorType::bf16) {
        for (int32_t i = 0; i < head_size; ++i) put(tile, first + i, float_to_bf16(values[i]));
    } else {
        const auto layout = kv_tile_layout(type, head_size);
        for (int32_t i = 0; i < head_size; i += kv_block_values) {
            const Block block = quantise(type, {values + i, kv_block_values});
            store_block(type, layout, tile, (first + i) / kv_block_values, block);
        }
    }
}

void load_kv_row(TensorType type, int32_t head_size, const std::byte* tile, int32_t token, float* values) {
    const size_t first = static_cast<size_t>(token) * head_size;
    if (type == TensorType::f32) {
        std::memcpy(values, tile + first * sizeof(float), head_size * sizeof(float));
    } else if (type == TensorType::f16) {
        for (int32_t i = 0; i < head_size; ++i) values[i] = f16_to_float(get<uint16_t>(tile, first + i));
    } else if (type == TensorType::bf16) {
        for (int32_t i = 0; i < head_size; ++i) values[i] = bf16_to_float(get<uint16_t>(tile, first + i));
    } else {
        const auto layout = kv_tile_layout(type, head_size);
        for (int32_t i = 0; i < head_size; i += kv_block_values) {
            load_block(type, layout, tile, (first + i) / kv_block_values, values + i);
        }
    }
}

void walsh_hadamard(std::span<float> values, int32_t run) {
    for (size_t half = 1; half < static_cast<size_t>(run); half *= 2) {
        for (size_t start = 0; start < values.size(); start += 2 * half) {
            for (size_t i = start; i < start + half; ++i) {
                const float sum = values[i] + values[i + half];
                values[i + half] = values[i] - values[i + half];
                values[i] = sum;
            }
        }
    }
    const float scale = 1 / std::sqrt(static_cast<float>(run));
    for (float& value : values) value *= scale;
}

}  // namespace quern
