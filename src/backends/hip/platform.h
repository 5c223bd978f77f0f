#pragma once

// The thin layer of backends/gpu/kernels/common.h, for RDNA in waves of 32. It is written in Clang's own attributes and
// built-in functions, without HIP's headers.

#include <cstddef>

#include "backends/gpu/kernel_traits.h"
#include "backends/hip/modules.h"

#define QUERN_ON_DEVICE __attribute__((device))
#define QUERN_DEVICE __attribute__((device, always_inline)) inline
#define QUERN_OUTLINED QUERN_DEVICE
#define QUERN_NEVER_INLINE __attribute__((device, noinline))
#define QUERN_PRAGMA(text) _Pragma(#text)
#define QUERN_UNROLL QUERN_PRAGMA(unroll)
#define QUERN_UNROLL_BY(count) QUERN_PRAGMA(unroll count)
#define QUERN_ROLLED QUERN_PRAGMA(unroll 1)
#define QUERN_UNITS WmmaRdna3<Rdna3>, WmmaRdna4<Rdna4>, Software<32>

#include "backends/gpu/plain_layer.h"

// From AMD's device library.
extern "C" {
using PrivateFloat = __attribute__((address_space(5))) float;
QUERN_ON_DEVICE __attribute__((pure)) float __ocml_log_f32(float x);
QUERN_ON_DEVICE __attribute__((pure)) float __ocml_log1p_f32(float x);
QUERN_ON_DEVICE float __ocml_sincos_f32(float angle, PrivateFloat* cosine);
}

namespace quern::gpu {

template <class T, int count>
using Vector = T __attribute__((ext_vector_type(count)));

template <class To, class From>
QUERN_DEVICE To cast(const From& value) {
    return __builtin_bit_cast(To, value);
}

// clang-format off
namespace math {
QUERN_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
QUERN_DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
QUERN_DEVICE float fmin(float a, float b) { return __builtin_fminf(a, b); }
QUERN_DEVICE float fabs(float x) { return __builtin_fabsf(x); }
QUERN_DEVICE float rint(float x) { return __builtin_rintf(x); }
QUERN_DEVICE float log(float x) { return __ocml_log_f32(x); }
QUERN_DEVICE float log1p(float x) { return __ocml_log1p_f32(x); }
}  // namespace math

QUERN_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
QUERN_DEVICE int block_threads() { return static_cast<int>(__builtin_amdgcn_workgroup_size_x()); }
QUERN_DEVICE int block_x() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
QUERN_DEVICE int block_y() { return static_cast<int>(__builtin_amdgcn_workgroup_id_y()); }
QUERN_DEVICE int block_z() { return static_cast<int>(__builtin_amdgcn_workgroup_id_z()); }
template <class T> QUERN_DEVICE T shuffle(T value, int lane) { return cast<T>(__builtin_amdgcn_ds_bpermute(4 * lane, cast<int>(value))); }
template <class T> QUERN_DEVICE T shuffle_xor(T value, int mask) { return shuffle(value, thread_index() % 32 ^ mask); }
/// Keeps the compiler from hoisting so many loads that registers spill.
QUERN_DEVICE void end_scheduling_group() { __builtin_amdgcn_sched_barrier(0); }
/// Keeps it from working out before a loop, and holding in registers, all that follows from a value.
QUERN_DEVICE int unhoisted(int value) { asm volatile("" : "+v"(value)); return value & 1023; }
QUERN_DEVICE int unhoisted_by(int value, int /*varying*/) { return value; }
QUERN_DEVICE int same_in_warp(int value) { return __builtin_amdgcn_readfirstlane(value); }
QUERN_DEVICE uint64_t load_fresh(const uint64_t* address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }
QUERN_DEVICE void store_through(uint64_t* address, uint64_t value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }
QUERN_DEVICE void sync_system() {}

using Halves = Vector<_Float16, 2>;
QUERN_DEVICE float half_to_float(uint32_t bits) { return cast<Halves>(bits)[0]; }
QUERN_DEVICE uint32_t pack_f16(float low, float high) { return cast<uint32_t>(Halves{static_cast<_Float16>(low), static_cast<_Float16>(high)}); }
QUERN_DEVICE uint32_t add_f16x2(uint32_t a, uint32_t b) { return cast<uint32_t>(cast<Halves>(a) + cast<Halves>(b)); }
QUERN_DEVICE uint32_t max_f16x2(uint32_t a, uint32_t b) { return cast<uint32_t>(__builtin_elementwise_max(cast<Halves>(a), cast<Halves>(b))); }
QUERN_DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) { return cast<uint32_t>(__builtin_elementwise_fma(cast<Halves>(a), cast<Halves>(b), cast<Halves>(c))); }
QUERN_DEVICE float exp2_fast(float x) { return __builtin_amdgcn_exp2f(x); }
QUERN_DEVICE float rsqrt_fast(float x) { return __builtin_amdgcn_rsqf(x); }
QUERN_DEVICE float divide_fast(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
QUERN_DEVICE void sine_cosine(float angle, float& sine, float& cosine) { float own; sine = __ocml_sincos_f32(angle, (PrivateFloat*)&own); cosine = own; }
// clang-format on

QUERN_DEVICE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

QUERN_DEVICE void sync_shared() {
#ifdef __GFX12__
    asm volatile("s_wait_dscnt 0" ::: "memory");
#else
    asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
    __builtin_amdgcn_s_barrier();
    asm volatile("" ::: "memory");
}

QUERN_DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

inline constexpr bool shuffles_bytes = true;

QUERN_DEVICE uint32_t shuffle_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
    return __builtin_amdgcn_perm(b, a, selectors);
}

/// Unlike NVIDIA's, it takes no nibble above 7.
QUERN_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t order) {
    return shuffle_bytes(a, b, (order & 7) | (order & 0x70) << 4 | (order & 0x700) << 8 | (order & 0x7000) << 12);
}

QUERN_DEVICE int dot_bytes(uint32_t a, uint32_t b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, static_cast<int>(a), true, static_cast<int>(b), sum, false);
#else
    return __builtin_amdgcn_sdot4(static_cast<int>(a), static_cast<int>(b), sum, false);
#endif
}

/// Without this, a product could sink past the end of its scheduling group, and keep its operands in registers.
template <class To, class From>
QUERN_DEVICE To in_order(From sums) {
    asm volatile("" : "+v"(sums));
    return cast<To>(sums);
}

/// `words` is the size of a 16-bit operand. Without the instructions, the functions are declared but never called.
#define QUERN_DECLARE_WMMA(words)                                                                                  \
    static constexpr bool available = false;                                                                       \
    QUERN_ON_DEVICE static void finish_now(Floats<8>&);                                                            \
    template <Half format>                                                                                         \
    QUERN_ON_DEVICE static Floats<8> wmma(const Words<words>&, const Words<words>&, const Floats<8>&);             \
    QUERN_ON_DEVICE static Words<8> wmma_bytes(const Words<words / 2>&, const Words<words / 2>&, const Words<8>&); \
    QUERN_ON_DEVICE static Words<8> wmma_bytes(const Words<words / 2>&, const Words<words / 2>&);

#define QUERN_DEFINE_WMMA(words, suffix)                                                                               \
    static constexpr bool available = true;                                                                            \
    QUERN_DEVICE static void finish_now(Floats<8>& sums) {                                                             \
        for (float& sum : sums.at) sum = in_order<float>(sum);                                                         \
    }                                                                                                                  \
    template <Half format>                                                                                             \
    QUERN_DEVICE static Floats<8> wmma(const Words<words>& a, const Words<words>& b, const Floats<8>& c) {             \
        using Operand = Vector<std::conditional_t<format == Half::f16, _Float16, short>, 2 * words>;                   \
        const auto sums = cast<Vector<float, 8>>(c);                                                                   \
        if constexpr (format == Half::f16) {                                                                           \
            return in_order<Floats<8>>(                                                                                \
                __builtin_amdgcn_wmma_f32_16x16x16_f16_##suffix(cast<Operand>(a), cast<Operand>(b), sums));            \
        } else {                                                                                                       \
            return in_order<Floats<8>>(                                                                                \
                __builtin_amdgcn_wmma_f32_16x16x16_bf16_##suffix(cast<Operand>(a), cast<Operand>(b), sums));           \
        }                                                                                                              \
    }                                                                                                                  \
    QUERN_DEVICE static Words<8> wmma_bytes(const Words<words / 2>& a, const Words<words / 2>& b, const Words<8>& c) { \
        using Operand = Vector<int, words / 2>;                                                                        \
        return in_order<Words<8>>(__builtin_amdgcn_wmma_i32_16x16x16_iu8_##suffix(                                     \
            true, cast<Operand>(a), true, cast<Operand>(b), cast<Vector<int, 8>>(c), false));                          \
    }                                                                                                                  \
    /* Without in_order, so that the GEMV's tiles share their loads and wait for them once. */                         \
    QUERN_DEVICE static Words<8> wmma_bytes(const Words<words / 2>& a, const Words<words / 2>& b) {                    \
        using Operand = Vector<int, words / 2>;                                                                        \
        return cast<Words<8>>(__builtin_amdgcn_wmma_i32_16x16x16_iu8_##suffix(                                         \
            true, cast<Operand>(a), true, cast<Operand>(b), Vector<int, 8>{}, false));                                 \
    }

struct Rdna3 {
#ifdef __GFX11__
    QUERN_DEFINE_WMMA(8, w32)
#else
    QUERN_DECLARE_WMMA(8)
#endif
};

struct Rdna4 {
#ifdef __GFX12__
    QUERN_DEFINE_WMMA(4, w32_gfx12)
#else
    QUERN_DECLARE_WMMA(4)
#endif
};

#undef QUERN_DECLARE_WMMA
#undef QUERN_DEFINE_WMMA

template <class Kernel, int most_threads>
__attribute__((global, amdgpu_flat_work_group_size(1, most_threads))) void entry(const Kernel kernel) {
    extern __attribute__((shared)) Words<4> shared[];
    if constexpr (is_available<Kernel>()) kernel(reinterpret_cast<std::byte*>(shared));
}

template <class Kernel>
void start_kernel(const Launch& call, Queue& queue) {
    start_function(reinterpret_cast<const void*>(entry<Kernel, most_threads_of<Kernel>()>), call, queue);
}

template <class Kernel>
Launch launch(const char* name, const Kernel& kernel, Grid grid, int threads, size_t shared_bytes = 0) {
    return Launch::of(name, start_kernel<Kernel>, kernel, grid, threads, shared_bytes);
}

}  // namespace quern::gpu
