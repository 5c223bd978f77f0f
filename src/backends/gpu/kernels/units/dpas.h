#pragma once

#include "backends/gpu/kernels/units/lane_rows.h"

namespace quern::gpu {

/// Intel's 8 x 16 x 16 product D = A B + C in sub-groups of 16, two to a tile. Lane l has column l of all three, which
/// for A is depth l. So the tile's left operand is B and its right one A, which leaves each lane with one row of the
/// tile.
template <class Instructions>
struct Dpas : LaneRows<16> {
    static constexpr MatrixUnit kind = MatrixUnit::dpas;
    static constexpr bool available = true;
    static constexpr int most_sums = 8;

    using Pairs = typename Instructions::Pairs;

    struct alignas(16) Right {
        uint16_t at[16];
    };

    QUERN_DEVICE static unsigned unhoisted_thread() { return Instructions::unhoisted(thread_index()); }

    template <class T>
    QUERN_DEVICE static T unhoisted_by(T value, int counter) {
        return static_cast<T>(gpu::unhoisted_by(static_cast<int>(value), counter));
    }

    /// Intel's compiler would spread a constant over the lanes again for every product, so a hidden 0 is added.
    QUERN_DEVICE static Words<16> sums_of(uint32_t value) {
        return LaneRows::sums_of(value + (unhoisted_thread() - thread_index()));
    }

    QUERN_DEVICE static Right load_right(const uint16_t* block, int stride) {
        Right right;
        if (stride == 16) {
            Instructions::template read_block<16>(right.at, block);
        } else {
            QUERN_UNROLL
            for (int i = 0; i < 16; ++i) right.at[i] = block[i * stride + lane()];
        }
        return right;
    }

    /// Four right operands: 32 lines of a matrix, 32 deep.
    struct Square {
        uint16_t at[64];

        QUERN_DEVICE Right right(int line_tile, int depth_tile) const {
            Right tile;
            QUERN_UNROLL
            for (int i = 0; i < 16; ++i) tile.at[i] = at[32 * depth_tile + 16 * line_tile + i];
            return tile;
        }
    };

    /// From `lines` x `depth` values in global memory, whose lines start on multiples of 64 bytes. Outside it are
    /// zeros.
    QUERN_DEVICE static Square fetch_square(const uint16_t* matrix, int lines, int depth, int line, int first) {
        Square square;
        Instructions::read_square(square.at, matrix, lines, depth, line, first);
        return square;
    }

    QUERN_DEVICE static Right load_right_transposed(const uint16_t* block, int stride) {
        return __builtin_bit_cast(Right, view<Words<8>>(block + lane() * stride));
    }

    template <Half format>
    QUERN_DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
        Instructions::template dpas<format>(sums.at, right.at, left);
        Instructions::template dpas<format>(sums.at + 8, right.at + 8, left);
    }

    QUERN_DEVICE static void multiply_codes(Words<16>& sums, const Left& left, const Right& right) {
        Instructions::dpas(sums.at, right.at, left);
        Instructions::dpas(sums.at + 8, right.at + 8, left);
    }

    /// The depth is two lines, so each row of A is an even line and then an odd one, and zeros in B choose between
    /// them.
    QUERN_DEVICE static Words<16> multiply_lines(const Words<4>* left, const Words<4>* right) {
        uint16_t pairs[8];
        Instructions::read_block(pairs, &view<uint16_t>(right));
        const Words<4> line = load_words(left + lane());
        Words<8> even{};
        Words<8> odd{};
        Instructions::dpas(even.at, pairs, {{line.at[0], line.at[1], line.at[2], line.at[3]}});
        Instructions::dpas(odd.at, pairs, {{0, 0, 0, 0, line.at[0], line.at[1], line.at[2], line.at[3]}});
        Words<16> sums;
        QUERN_UNROLL
        for (int i = 0; i < 16; ++i) sums.at[i] = (i % 2 == 0 ? even : odd).at[i / 2];
        return sums;
    }
};

}  // namespace quern::gpu
