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

    /// The phase then also waits for the copy engine to deliver so many bytes.
    QUERN_DEVICE void arrive_expecting(uint32_t bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    /// At the barrier in the same place of one of the cluster's blocks.
    QUERN_DEVICE void arrive_in_block(int block) {
        asm volatile(
            "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
            "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
            "r"(block)
            : "memory");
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

QUERN_DEVICE void copy_bulk(void* shared, const void* source, uint32_t bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(source), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}

/// To the same place, and the same barrier, in both blocks of a cluster of two.
QUERN_DEVICE void copy_bulk_to_pair(void* shared, const void* source, uint32_t bytes, Barrier& done) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(shared_address(shared)),
        "l"(source), "r"(bytes), "r"(shared_address(&done)), "h"(uint16_t{3})
        : "memory");
}

/// Two groups take turns through these. The group that gives a turn does not wait.
QUERN_DEVICE void await_turn(int group) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * group_threads) : "memory");
}

QUERN_DEVICE void give_turn(int group) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + group), "n"(2 * group_threads) : "memory");
}

/// Among the block's first `count` warps. It shares its barrier with the first group's turns.
QUERN_DEVICE void sync_first_warps(int count) {
    asm volatile("bar.sync 1, %0;" ::"r"(count * warp_lanes) : "memory");
}

QUERN_DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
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

/// Names an operand without swizzle, stored as [run of 16 bytes][row] with `rows` rows. Adding works as above.
QUERN_DEVICE uint64_t describe_quads(const void* start, int rows) {
    constexpr uint64_t eight_rows = 128;
    return (shared_address(start) >> 4 & 0x3fff) | static_cast<uint64_t>(rows) << 16 | eight_rows >> 4 << 32;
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

template <int words, int count>
QUERN_DEVICE void pin(Words<words> (&values)[count]) {
    QUERN_UNROLL
    for (int i = 0; i < words * count; ++i) asm volatile("" : "+r"(values[i / words].at[i % words])::"memory");
}

// clang-format off
#define QUERN_TILE(as, i) as(sums[i].at[0]), as(sums[i].at[1]), as(sums[i].at[2]), as(sums[i].at[3]), \
                          as(sums[i].at[4]), as(sums[i].at[5]), as(sums[i].at[6]), as(sums[i].at[7])
#define QUERN_4_TILES(as, i) QUERN_TILE(as, i), QUERN_TILE(as, i + 1), QUERN_TILE(as, i + 2), QUERN_TILE(as, i + 3)
#define QUERN_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
                       "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define QUERN_NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
                      "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define QUERN_LAST_64 "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
                      "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, " \
                      "%100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
                      "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define QUERN_LEFT "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3])

/// 64 x 64 x 16 in f16, with both operands stored as [row or column][depth]. Each warp gets 16 rows.
template <bool accumulate>
QUERN_DEVICE void multiply_shared_f16(Sums* sums, uint64_t left, uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" QUERN_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : QUERN_4_TILES("+f", 0) : "l"(left), "l"(right), "n"(accumulate ? 1 : 0));
}

/// Adds 64 x `columns` x 16 in f16, with the left operand in registers and the right one stored as [depth][column].
template <int columns>
QUERN_DEVICE void multiply_transposed_f16(Sums* sums, const Words<4>& left, uint64_t right) {
    static_assert(columns == 64 || columns == 128);
    if constexpr (columns == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" QUERN_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : QUERN_4_TILES("+f", 0) : QUERN_LEFT, "l"(right));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" QUERN_FIRST_32 ", " QUERN_NEXT_32
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : QUERN_4_TILES("+f", 0), QUERN_4_TILES("+f", 4) : QUERN_LEFT, "l"(right));
    }
}

/// Adds 64 x `columns` x 16 in bf16, with the left operand in registers and the right one stored as [column][depth].
template <int columns>
QUERN_DEVICE void multiply_bf16(Sums* sums, const Words<4>& left, uint64_t right) {
    static_assert(columns == 64 || columns == 128);
    if constexpr (columns == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" QUERN_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                     : QUERN_4_TILES("+f", 0) : QUERN_LEFT, "l"(right));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" QUERN_FIRST_32 ", " QUERN_NEXT_32
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                     : QUERN_4_TILES("+f", 0), QUERN_4_TILES("+f", 4) : QUERN_LEFT, "l"(right));
    }
}

/// Adds 64 x 256 x 32 in signed bytes, with both operands stored as [row or column][depth].
QUERN_DEVICE void multiply_codes(Words<8>* sums, uint64_t left, uint64_t right) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" QUERN_FIRST_32 ", " QUERN_NEXT_32 ", " QUERN_LAST_64
                 "}, %128, %129, 1;"
                 : QUERN_4_TILES("+r", 0), QUERN_4_TILES("+r", 4), QUERN_4_TILES("+r", 8), QUERN_4_TILES("+r", 12)
                 : "l"(left), "l"(right));
}

// clang-format on

#undef QUERN_TILE
#undef QUERN_4_TILES
#undef QUERN_FIRST_32
#undef QUERN_NEXT_32
#undef QUERN_LAST_64
#undef QUERN_LEFT

}  // namespace quern::gpu::hopper
