#pragma once

// The parts of the thin layer that need no special instruction, for platforms that lack NVIDIA's. QUERN_DEVICE is
// defined first.

#include "backends/gpu/words.h"

namespace quern::gpu {

// clang-format off
QUERN_DEVICE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
QUERN_DEVICE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
QUERN_DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t other) { return (value & mask) | other; }
QUERN_DEVICE void prefetch(const void* /*address*/) {}
QUERN_DEVICE void commit_copies() {}
template <int pending> QUERN_DEVICE void await_copies() {}
QUERN_DEVICE void await_dependencies() {}
QUERN_DEVICE void admit_next_kernel() {}
template <int count> QUERN_DEVICE Words<count> load_once(const Words<count>* address) { return *address; }
// clang-format on

QUERN_DEVICE uint32_t pack_bf16(float low, float high) {
    const auto rounded = [](float value) {
        return as_bits(value) + (value != value ? 0 : 0x7fffU + (as_bits(value) >> 16 & 1U));
    };
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000U);
}

/// Byte i of the result is byte (order >> 4i) % 8 of the two words.
QUERN_DEVICE uint32_t permute_by_shifts(uint32_t a, uint32_t b, uint32_t order) {
    uint32_t result = 0;
    QUERN_UNROLL
    for (int i = 0; i < 4; ++i) {
        const uint32_t byte = order >> 4 * i & 7;
        const uint32_t value = (byte < 4 ? a : b) >> byte % 4 * 8 & 0xff;
        result |= ((order >> 4 * i & 8) == 0 ? value : (value >> 7) * 0xff) << 8 * i;
    }
    return result;
}

inline constexpr bool permutes_by_any_order = false;
inline constexpr bool copies_in_background = false;
inline constexpr bool gemv_fetches_ahead = false;

/// Word by word, since a whole struct that is only ever copied may not get registers.
QUERN_DEVICE void copy_async(void* shared, const void* source, bool present) {
    uint32_t words[4];
    QUERN_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = static_cast<const Words<4>*>(source)->at[i];
    QUERN_UNROLL
    for (int i = 0; i < 4; ++i) static_cast<Words<4>*>(shared)->at[i] = present ? words[i] : 0;
}

}  // namespace quern::gpu
