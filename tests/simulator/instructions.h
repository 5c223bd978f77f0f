#pragma once

#include "backends/gpu/words.h"

/// Models of the matrix instructions, under the names that the real platforms give them.
namespace quern::gpu {

/// What a simulated device does wrong in its matrix instructions.
enum class Fault { none, disturbed_layout, crash, hang };
inline thread_local Fault current_fault = Fault::none;

struct Nvidia {
    static Words<4> load_tiles(const uint16_t* row);
    static Words<4> load_tiles_transposed(const uint16_t* row);
    template <Half format>
    static void mma(float* sums, const Words<4>& left, uint32_t right_low, uint32_t right_high);
    static void mma_bytes(uint32_t* sums, const Words<4>& left, uint32_t right_low, uint32_t right_high);
    static void mma_short_bytes(uint32_t* sums, const Words<2>& left, uint32_t right) {
        mma_bytes(sums, {{left.at[0], left.at[1]}}, right, 0);
    }
};

template <int words>
struct Rdna {
    static constexpr bool available = true;
    static void finish_now(Floats<8>& /*sums*/) {}
    template <Half format>
    static Floats<8> wmma(const Words<words>& a, const Words<words>& b, const Floats<8>& c);
    static Words<8> wmma_bytes(const Words<words / 2>& a, const Words<words / 2>& b, const Words<8>& c = {});
};

struct PlainPairs;

struct Xe2 {
    static int unhoisted(int value) { return value & 1023; }
    template <int count = 8>
    static void read_block(uint16_t* values, const uint16_t* block);
    /// Whatever the extension leaves undefined is an Error.
    static void read_square(uint16_t* values, const uint16_t* matrix, int rows, int columns, int row, int column);
    template <Half format>
    static void dpas(float* sums, const uint16_t* a, const Words<8>& b);
    static void dpas(uint32_t* sums, const uint16_t* a, const Words<8>& b);

    using Pairs = PlainPairs;
};

}  // namespace quern::gpu
