#pragma once

// The thin layer of backends/gpu/kernels/common.h, for sm_80 and later.

#include <cstddef>
#include <type_traits>

#include "backends/cuda/queue.h"
#include "backends/gpu/kernel_traits.h"
#include "backends/gpu/words.h"

#define QUERN_DEVICE __device__ __forceinline__
#define QUERN_OUTLINED QUERN_DEVICE
#define QUERN_NEVER_INLINE __device__ __noinline__
#define QUERN_UNITS Mma<Nvidia>, Software<32>
#define QUERN_PRAGMA(text) _Pragma(#text)
#define QUERN_UNROLL QUERN_PRAGMA(unroll)
#define QUERN_UNROLL_BY(count) QUERN_PRAGMA(unroll count)
#define QUERN_ROLLED QUERN_PRAGMA(unroll 1)

namespace quern::gpu {

// clang-format off
namespace math {
QUERN_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
QUERN_DEVICE float fmax(float a, float b) { return fmaxf(a, b); }
QUERN_DEVICE float fmin(float a, float b) { return fminf(a, b); }
QUERN_DEVICE float fabs(float x) { return fabsf(x); }
QUERN_DEVICE float rint(float x) { return rintf(x); }
QUERN_DEVICE float log(float x) { return logf(x); }
QUERN_DEVICE float log1p(float x) { return log1pf(x); }
}  // namespace math

QUERN_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
QUERN_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
QUERN_DEVICE int block_x() { return static_cast<int>(blockIdx.x); }
QUERN_DEVICE int block_y() { return static_cast<int>(blockIdx.y); }
QUERN_DEVICE int block_z() { return static_cast<int>(blockIdx.z); }
QUERN_DEVICE void sync_block() { __syncthreads(); }
QUERN_DEVICE void sync_shared() { __syncthreads(); }
QUERN_DEVICE void sync_warp() { __syncwarp(); }
template <class T> QUERN_DEVICE T shuffle(T value, int lane) { return __shfl_sync(~0U, value, lane); }
template <class T> QUERN_DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0U, value, mask); }

QUERN_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
QUERN_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
QUERN_DEVICE int dot_bytes(uint32_t a, uint32_t b, int sum) { return __dp4a(static_cast<int>(a), static_cast<int>(b), sum); }
QUERN_DEVICE void end_scheduling_group() {}
QUERN_DEVICE int unhoisted(int value) { return value; }
QUERN_DEVICE int unhoisted_by(int value, int /*varying*/) { return value; }
QUERN_DEVICE int same_in_warp(int value) { return shuffle(value, 0); }
QUERN_DEVICE float rsqrt_fast(float x) { return rsqrtf(x); }
QUERN_DEVICE float divide_fast(float a, float b) { return __fdividef(a, b); }
QUERN_DEVICE void sine_cosine(float angle, float& sine, float& cosine) { sincosf(angle, &sine, &cosine); }
// clang-format on

inline constexpr bool permutes_by_any_order = true;
inline constexpr bool shuffles_bytes = false;
__device__ uint32_t shuffle_bytes(uint32_t a, uint32_t b, uint32_t selectors);

/// A nibble of `order` above 7 gives its byte's sign, which __byte_perm would spend an instruction on preventing.
QUERN_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t order) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(order));
    return result;
}

QUERN_DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/// (value & mask) | other. The compiler would take two instructions where both are constants.
QUERN_DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t other) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(other));
    return result;
}

QUERN_DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

QUERN_DEVICE uint32_t pack_f16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/// Of the low half.
QUERN_DEVICE float half_to_float(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
}

QUERN_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

QUERN_DEVICE uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
    uint32_t result;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
#else
    return fma_bf16x2(a, b, 0x80008000U);
#endif
}

QUERN_DEVICE uint32_t add_f16x2(uint32_t a, uint32_t b) {
    uint32_t result;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

QUERN_DEVICE uint32_t max_f16x2(uint32_t a, uint32_t b) {
    uint32_t result;
    asm("max.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

QUERN_DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/// Volatile, so that loads stay ahead of the wait for the kernel before.
template <int count>
QUERN_DEVICE Words<count> load_once(const Words<count>* address) {
    Words<count> words;
    uint32_t* at = words.at;
    if constexpr (count == 4) {
        asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                     : "l"(address));
    } else if constexpr (count == 2) {
        asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];" : "=r"(at[0]), "=r"(at[1]) : "l"(address));
    } else {
        asm volatile("ld.global.nc.L1::no_allocate.b32 %0, [%1];" : "=r"(at[0]) : "l"(address));
    }
    return words;
}

QUERN_DEVICE uint64_t load_fresh(const uint64_t* address) {
    return *static_cast<const volatile uint64_t*>(address);
}

QUERN_DEVICE void store_through(uint64_t* address, uint64_t value) {
    *static_cast<volatile uint64_t*>(address) = value;
}

QUERN_DEVICE void sync_system() {}

QUERN_DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

QUERN_DEVICE uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

inline constexpr bool copies_in_background = true;
inline constexpr bool gemv_fetches_ahead = true;

QUERN_DEVICE void copy_async(void* shared, const void* source, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(source),
                 "r"(present ? 16 : 0)
                 : "memory");
}

QUERN_DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int pending>
QUERN_DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// What units/mma.h is made of.
struct Nvidia {
    /// Four 8 x 8 tiles from shared memory; lane l names row l % 8 of tile l / 8.
    QUERN_DEVICE static Words<4> load_tiles(const uint16_t* row) {
        Words<4> tiles;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(tiles.at[0]), "=r"(tiles.at[1]), "=r"(tiles.at[2]), "=r"(tiles.at[3])
                     : "r"(shared_address(row))
                     : "memory");
        return tiles;
    }

    QUERN_DEVICE static Words<4> load_tiles_transposed(const uint16_t* row) {
        Words<4> tiles;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(tiles.at[0]), "=r"(tiles.at[1]), "=r"(tiles.at[2]), "=r"(tiles.at[3])
                     : "r"(shared_address(row))
                     : "memory");
        return tiles;
    }

#define QUERN_MMA(type)                                                        \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
        : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right_low), "r"(right_high))

    template <Half format>
    QUERN_DEVICE static void mma(float* sums, const Words<4>& left, uint32_t right_low, uint32_t right_high) {
        if constexpr (format == Half::f16) {
            QUERN_MMA("f16");
        } else {
            QUERN_MMA("bf16");
        }
    }

#undef QUERN_MMA

    QUERN_DEVICE static void mma_bytes(uint32_t* sums, const Words<4>& left, uint32_t right_low, uint32_t right_high) {
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
            : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right_low), "r"(right_high));
    }

    /// The same with a depth of 16.
    QUERN_DEVICE static void mma_short_bytes(uint32_t* sums, const Words<2>& left, uint32_t right) {
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
            : "r"(left.at[0]), "r"(left.at[1]), "r"(right));
    }
};

QUERN_DEVICE void await_dependencies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

QUERN_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Kernel, int most_threads, int least_blocks>
__global__ void __launch_bounds__(most_threads, least_blocks) entry(const __grid_constant__ Kernel kernel) {
    extern __shared__ __align__(1024) std::byte shared[];
    if constexpr (!WaitsForPeers<Kernel>) admit_next_kernel();
    if constexpr (!StartsEarly<Kernel>) await_dependencies();
    kernel(shared);
}

template <class Kernel>
void start_kernel(const Launch& call, Queue& queue) {
    const auto function = entry<Kernel, most_threads_of<Kernel>(), least_blocks_of<Kernel>()>;
    start_function(reinterpret_cast<const void*>(function), call, queue);
}

template <class Kernel>
Launch launch(const char* name, const Kernel& kernel, Grid grid, int threads, size_t shared_bytes = 0) {
    return Launch::of(name, start_kernel<Kernel>, kernel, grid, threads, shared_bytes);
}

}  // namespace quern::gpu
