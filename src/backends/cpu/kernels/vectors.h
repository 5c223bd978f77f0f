#pragma once

/// The thin layer under the CPU kernels: the compiler's vector types, and the few operations that they lack.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#ifdef QUERN_CPU_NEON
#include <arm_neon.h>
#else
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/target.h"

QUERN_KERNELS_BEGIN

#if defined(QUERN_CPU_AVX512)
inline constexpr int lanes = 16;
inline constexpr int registers = 32;
#elif defined(QUERN_CPU_AVX2)
inline constexpr int lanes = 8;
inline constexpr int registers = 16;
#else
inline constexpr int lanes = 4;
inline constexpr int registers = 32;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Bits = uint32_t __attribute__((vector_size(4 * lanes)));

template <class T = Floats>
QUERN_INLINE T load(const void* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
}

template <class T>
QUERN_INLINE void store(void* address, T value) {
    std::memcpy(address, &value, sizeof value);
}

// NOLINTBEGIN(portability-simd-intrinsics)
// clang-format off
#if defined(QUERN_CPU_AVX512)

QUERN_INLINE Floats all(float value) { return _mm512_set1_ps(value); }
QUERN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
QUERN_INLINE Floats load_f16(const void* address) { return _mm512_cvtph_ps(load<__m256i>(address)); }
QUERN_INLINE Bits load_u16(const void* address) { return (Bits)_mm512_cvtepu16_epi32(load<__m256i>(address)); }
QUERN_INLINE Ints load_i8(const void* address) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(address)); }
QUERN_INLINE void store_i8(void* address, Ints values) { store(address, _mm512_cvtepi32_epi8((__m512i)values)); }
QUERN_INLINE Ints nearest(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
QUERN_INLINE float sum_lanes(Floats values) { return _mm512_reduce_add_ps(values); }
QUERN_INLINE float max_lanes(Floats values) { return _mm512_reduce_max_ps(values); }
QUERN_INLINE float half_to_float(uint16_t bits) { return _cvtsh_ss(bits); }

/// Each byte is below 16.
QUERN_INLINE Bits look_up_bytes(const int8_t* sixteen, Bits bytes) { return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(sixteen)), (__m512i)bytes); }
QUERN_INLINE Bits gather(const uint32_t* words, Bits indices) { return (Bits)_mm512_i32gather_epi32((__m512i)indices, words, 4); }

inline constexpr bool signed_byte_codes = false;

/// Adds to each lane the products of its four codes in each of `steps` vectors with the next four activations.
template <int code_bits, int steps>
QUERN_INLINE Ints dot(Ints sums, const Bits* codes, const int8_t* activations) {
    QUERN_UNROLL
    for (int i = 0; i < steps; ++i) {
        sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes[i], _mm512_set1_epi32(load<int32_t>(activations + 4 * i)));
    }
    return sums;
}

#elif defined(QUERN_CPU_AVX2)

QUERN_INLINE Floats all(float value) { return _mm256_set1_ps(value); }
QUERN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
QUERN_INLINE Floats load_f16(const void* address) { return _mm256_cvtph_ps(load<__m128i>(address)); }
QUERN_INLINE Bits load_u16(const void* address) { return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(address)); }
QUERN_INLINE Ints load_i8(const void* address) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(address))); }
QUERN_INLINE Ints nearest(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
QUERN_INLINE Bits look_up_bytes(const int8_t* sixteen, Bits bytes) { return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(sixteen)), (__m256i)bytes); }
QUERN_INLINE Bits gather(const uint32_t* words, Bits indices) { return (Bits)_mm256_i32gather_epi32(reinterpret_cast<const int*>(words), (__m256i)indices, 4); }
QUERN_INLINE float half_to_float(uint16_t bits) { return _cvtsh_ss(bits); }

QUERN_INLINE void store_i8(void* address, Ints values) {
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    store(address, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}

QUERN_INLINE float sum_lanes(Floats values) {
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

QUERN_INLINE float max_lanes(Floats values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return std::max(four[0], four[1]);
}

inline constexpr bool signed_byte_codes = true;

template <int code_bits, int steps>
QUERN_INLINE Ints dot(Ints sums, const Bits* codes, const int8_t* activations) {
    // Products add up in 16 bits for as long as they cannot overflow.
    constexpr int run = std::clamp(128 >> code_bits, 1, steps);
    QUERN_UNROLL
    for (int first = 0; first < steps; first += run) {
        __m256i pairs = _mm256_setzero_si256();
        QUERN_UNROLL
        for (int i = first; i < first + run; ++i) {
            const auto weight_codes = (__m256i)codes[i];
            const __m256i four = _mm256_set1_epi32(load<int32_t>(activations + 4 * i));
            const __m256i products = code_bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(weight_codes), _mm256_sign_epi8(four, weight_codes))
                                                    : _mm256_maddubs_epi16(weight_codes, four);
            pairs = _mm256_add_epi16(pairs, products);
        }
        sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    return sums;
}

#else

QUERN_INLINE Floats all(float value) { return vdupq_n_f32(value); }
QUERN_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
QUERN_INLINE Floats load_f16(const void* address) { return vcvt_f32_f16(load<float16x4_t>(address)); }
QUERN_INLINE Bits load_u16(const void* address) { return vmovl_u16(load<uint16x4_t>(address)); }
QUERN_INLINE Ints load_i8(const void* address) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(address))))); }
QUERN_INLINE Ints nearest(Floats values) { return vcvtnq_s32_f32(values); }
QUERN_INLINE Bits look_up_bytes(const int8_t* sixteen, Bits bytes) { return (Bits)vqtbl1q_s8(vld1q_s8(sixteen), (uint8x16_t)bytes); }
QUERN_INLINE Bits gather(const uint32_t* words, Bits at) { return Bits{words[at[0]], words[at[1]], words[at[2]], words[at[3]]}; }
QUERN_INLINE float sum_lanes(Floats values) { return vaddvq_f32(values); }
QUERN_INLINE float max_lanes(Floats values) { return vmaxvq_f32(values); }
QUERN_INLINE float half_to_float(uint16_t bits) { return load<__fp16>(&bits); }

QUERN_INLINE void store_i8(void* address, Ints values) {
    const int16x4_t halves = vmovn_s32(values);
    store(address, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0));
}

inline constexpr bool signed_byte_codes = true;

template <int code_bits, int steps>
QUERN_INLINE Ints dot(Ints sums, const Bits* codes, const int8_t* activations) {
    QUERN_UNROLL
    for (int i = 0; i < steps; i += 4) {
        const int8x16_t sixteen = vld1q_s8(activations + 4 * i);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i], sixteen, 0);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i + 1], sixteen, 1);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i + 2], sixteen, 2);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i + 3], sixteen, 3);
    }
    return sums;
}

#endif

QUERN_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
QUERN_INLINE Floats load_bf16(const void* address) { return (Floats)(load_u16(address) << 16); }
QUERN_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
// clang-format on
// NOLINTEND(portability-simd-intrinsics)

QUERN_INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(numbers);
}

/// Within 2e-7. Below -60 it is exactly 0, so that no product with it is subnormal, which is slow. NaN stays NaN.
QUERN_INLINE Floats exp(Floats x) {
    const Floats bounded = x > 88 ? all(88) : x < -61 ? all(-61) : x;
    const Ints power = nearest(bounded * 1.44269504F);
    const Floats rest = fma(to_floats(power), all(2.12194440e-4F), fma(to_floats(power), all(-0.693359375F), bounded));
    Floats series = all(1.0F / 720);
    for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
        series = fma(series, rest, all(coefficient));
    return x < -60 ? Floats{} : series * (Floats)((Bits)(power + 127) << 23);
}

QUERN_INLINE Floats sigmoid(Floats x) {
    return 1 / (1 + exp(-x));
}

QUERN_INLINE Floats silu(Floats x) {
    return x / (1 + exp(-x));
}

QUERN_INLINE float dot(const float* a, const float* b, int count) {
    Floats sums[2] = {};
    for (int i = 0; i < count; i += 2 * lanes) {
        sums[0] = fma(load(a + i), load(b + i), sums[0]);
        sums[1] = fma(load(a + i + lanes), load(b + i + lanes), sums[1]);
    }
    return sum_lanes(sums[0] + sums[1]);
}

QUERN_INLINE void scale(float* values, float factor, int count) {
    for (int i = 0; i < count; i += lanes) store(values + i, load(values + i) * factor);
}

/// values += factor * added
QUERN_INLINE void add_scaled(float* values, float factor, const float* added, int count) {
    for (int i = 0; i < count; i += lanes) store(values + i, fma(all(factor), load(added + i), load(values + i)));
}

QUERN_KERNELS_END
