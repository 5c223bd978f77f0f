#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace quern {

/// The storage types that Quern computes with. The values are GGUF's type ids.
enum class TensorType : uint32_t {
    f32 = 0,
    f16 = 1,
    q4_0 = 2,
    q4_1 = 3,
    q5_0 = 6,
    q5_1 = 7,
    q8_0 = 8,
    q2_k = 10,
    q3_k = 11,
    q4_k = 12,
    q5_k = 13,
    q6_k = 14,
    iq2_xxs = 16,
    iq2_xs = 17,
    iq3_xxs = 18,
    iq1_s = 19,
    iq4_nl = 20,
    iq3_s = 21,
    iq2_s = 22,
    iq4_xs = 23,
    iq1_m = 29,
    bf16 = 30,
    tq1_0 = 34,
    tq2_0 = 35,
    mxfp4 = 39,
    nvfp4 = 40,
    q1_0 = 41,
    q2_0 = 42,
    pq2_0 = 142,
};

struct TensorTypeInfo {
    TensorType type;
    std::string_view name;
    int32_t block_values;
    int32_t block_bytes;
};

inline constexpr std::array<TensorTypeInfo, 29> tensor_types{{
    {TensorType::f32, "f32", 1, 4},
    {TensorType::f16, "f16", 1, 2},
    {TensorType::bf16, "bf16", 1, 2},
    {TensorType::q4_0, "q4_0", 32, 18},
    {TensorType::q4_1, "q4_1", 32, 20},
    {TensorType::q5_0, "q5_0", 32, 22},
    {TensorType::q5_1, "q5_1", 32, 24},
    {TensorType::q8_0, "q8_0", 32, 34},
    {TensorType::q2_k, "q2_K", 256, 84},
    {TensorType::q3_k, "q3_K", 256, 110},
    {TensorType::q4_k, "q4_K", 256, 144},
    {TensorType::q5_k, "q5_K", 256, 176},
    {TensorType::q6_k, "q6_K", 256, 210},
    {TensorType::iq4_nl, "iq4_nl", 32, 18},
    {TensorType::iq4_xs, "iq4_xs", 256, 136},
    {TensorType::iq3_s, "iq3_s", 256, 110},
    {TensorType::iq3_xxs, "iq3_xxs", 256, 98},
    {TensorType::iq2_s, "iq2_s", 256, 82},
    {TensorType::iq2_xs, "iq2_xs", 256, 74},
    {TensorType::iq2_xxs, "iq2_xxs", 256, 66},
    {TensorType::iq1_m, "iq1_m", 256, 56},
    {TensorType::iq1_s, "iq1_s", 256, 50},
    {TensorType::mxfp4, "mxfp4", 32, 17},
    {TensorType::nvfp4, "nvfp4", 64, 36},
    {TensorType::tq1_0, "tq1_0", 256, 54},
    {TensorType::tq2_0, "tq2_0", 256, 66},
    {TensorType::q1_0, "q1_0", 128, 18},
    {TensorType::q2_0, "q2_0", 64, 18},
    {TensorType::pq2_0, "pq2_0", 128, 34},
}};

constexpr bool is_float_type(TensorType type) {
    return type == TensorType::f32 || type == TensorType::f16 || type == TensorType::bf16;
}

/// Described by formats/table_runs.h, where the other quantised types are by formats/block_layout.h.
constexpr bool is_table_type(TensorType type) {
    return type > TensorType::q6_k && type != TensorType::bf16;
}

constexpr TensorTypeInfo type_info(TensorType type) {
    for (const auto& info : tensor_types) {
        if (info.type == type) return info;
    }
    return {type, "unknown", 1, 0};
}

/// Bytes that `values` take in a file. `values` is a multiple of the type's block.
constexpr uint64_t stored_bytes(TensorType type, uint64_t values) {
    const auto info = type_info(type);
    return values / info.block_values * info.block_bytes;
}

}  // namespace quern
