#pragma once

// Hopper's asynchronous matrix instructions and barriers. They exist on sm_90a alone; elsewhere QUERN_HOPPER is 0.

#include "backends/gpu/kernels/units/mma.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define QUERN_HOPPER 1
#else
#define QUERN_HOPPER 0
#endif

namespace quern::gpu::hopper {

inline constexpr int group_threads = 128;

/// Each warp of a group has its sums as that unit does.
using Unit = Mma<Nvidia>;
using Sums = Unit::Sums;

/// A barrier in shared memory that completes a phase once enough threads have arrived.
struct Barrier {
    uint64_t state;

    QUERN_DEVICE void initialise(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    QUERN_DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /// Phases count from 0, and phase -1 is complete from the start.
    QUERN_DEVICE void await(int phase) {
        asm volatile(
            "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::
                "r"(shared_address(this)),
            "r"(phase & 1)
            : "memory");
    }
};

/// Makes this thread's stores to shared memory visible to the matrix units and the copy engine.
QUERN_DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

QUERN_DEVICE void prefetch_bulk(const void* source, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

template <int registers>
QUERN_DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}

template <int registers>
QUERN_DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}

/// Operands in shared memory are slabs of rows of 64 values. A row's eight runs are shuffled by the row's index, which
/// is the instructions' 128-byte swizzle; a slab starts at a multiple of 1,024 bytes. This gives a run's place.
QUERN_DEVICE unsigned swizzled_run(unsigned row, unsigned run_in_slab) {
    return row * 8 + (run_in_slab ^ row % 8);
}

/// Names such an operand. `slab_bytes` matters only where the rows are the depth, and the operand spans slabs. Adding n
/// to the result moves its start by n runs.
QUERN_DEVICE uint64_t describe(const void* start, int slab_bytes = 16) {
    constexpr uint64_t eight_rows = 1024;
    return (shared_address(start) >> 4 & 0x3fff) | static_cast<uint64_t>(slab_bytes >> 4) << 16 |
           eight_rows >> 4 << 32 | uint64_t{1} << 62;
}

QUERN_DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

QUERN_DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int pending>
QUERN_DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Keeps the compiler from moving uses of these sums across a begin or an await.
template <int count>
QUERN_DEVICE void pin(Sums (&sums)[count]) {
    QUERN_UNROLL
    for (int i = 0; i < 8 * count; ++i) asm volatile("" : "+f"(sums[i / 8].at[i % 8])::"memory");
}

// clang-format off
#define QUERN_TILE(i) "+f"(sums[i].at[0]), "+f"(sums[i].at[1]), "+f"(sums[i].at[2]), "+f"(sums[i].at[3]), \
                      "+f"(sums[i].at[4]), "+f"(sums[i].at[5]), "+f"(sums[i].at[6]), "+f"(sums[i].at[7])
#define QUERN_4_TILES(i) QUERN_TILE(i), QUERN_TILE(i + 1), QUERN_TILE(i + 2), QUERN_TILE(i + 3)
#define QUERN_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
                       "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define QUERN_NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
                      "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define QUERN_LEFT "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3])

/// 64 x 64 x 16 in f16, with both operands stored as [row or column][depth]. Each warp gets 16 rows.
template <bool accumulate>
QUERN_DEVICE void multiply_shared_f16(Sums* sums, uint64_t left, uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" QUERN_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : QUERN_4_TILES(0) : "l"(left), "l"(right), "n"(accumulate ? 1 : 0));
}

/// Adds 64 x 128 x 16 in f16, with the left operand in registers and the right one stored as [depth][column].
QUERN_DEVICE void multiply_transposed_f16(Sums* sums, const Words<4>& left, uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" QUERN_FIRST_32 ", " QUERN_NEXT_32
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : QUERN_4_TILES(0), QUERN_4_TILES(4) : QUERN_LEFT, "l"(right));
}

// clang-format on

#undef QUERN_TILE
#undef QUERN_4_TILES
#undef QUERN_FIRST_32
#undef QUERN_NEXT_32
#undef QUERN_LEFT

}  // namespace quern::gpu::hopper
