#pragma once

#include "backends/gpu/kernels/units/lane_rows.h"

/// AMD's D = A B + C in waves of 32. Lane l has row l % 16 of A, and column l % 16 of B and of D. So the tile's left
/// operand is B and its right one A, which leaves each lane with one row of the tile.
namespace quern::gpu {

template <int which, int count>
QUERN_DEVICE Words<count / 2> half_of(const Words<count>& words) {
    Words<count / 2> half;
    QUERN_UNROLL
    for (int i = 0; i < count / 2; ++i) half.at[i] = words.at[which * count / 2 + i];
    return half;
}

/// Both halves of the wave hold the whole of A and B. Register i of D is its row 2i + l / 16.
template <class Instructions>
struct WmmaRdna3 : LaneRows<32> {
    static constexpr MatrixUnit kind = MatrixUnit::wmma_rdna3;
    static constexpr bool available = Instructions::available;
    static constexpr int most_sums = 16;

    using Right = Words<8>;

    QUERN_DEVICE static Left fetch_left(const uint16_t* block, int stride) { return load_left(block, stride); }

    /// The column that this lane supplies. Interleaving them undoes the interleaving of D's rows.
    QUERN_DEVICE static int right_column() { return lane() % 2 * 8 + lane() % 16 / 2; }

    QUERN_DEVICE static Right load_right(const uint16_t* block, int stride) {
        return view<Right>(block + right_column() * stride);
    }

    QUERN_DEVICE static Right load_right_transposed(const uint16_t* block, int stride) {
        return gather<8>(block + right_column(), stride);
    }

    template <Half format>
    QUERN_DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
        sums = Instructions::template wmma<format>(right, left, sums);
    }

    QUERN_DEVICE static Words<8> multiply_lines(const Words<4>* left, const Words<4>* right) {
        return Instructions::wmma_bytes(load_words(right + right_column()), load_words(left + row(0)));
    }

    QUERN_DEVICE static void multiply_codes(Words<8>& sums, const Left& left, const Right& right) {
        sums = Instructions::wmma_bytes(half_of<0>(right), half_of<0>(left), sums);
        sums = Instructions::wmma_bytes(half_of<1>(right), half_of<1>(left), sums);
    }

    QUERN_DEVICE static void finish_now(Sums& sums) { Instructions::finish_now(sums); }
};

/// Each half of the wave holds half of the depth. Register i of D is its row 8 (l / 16) + i.
template <class Instructions>
struct WmmaRdna4 : LaneRows<32> {
    static constexpr MatrixUnit kind = MatrixUnit::wmma_rdna4;
    static constexpr bool available = Instructions::available;
    static constexpr int most_sums = 16;

    using Left = Words<4>;
    using Right = Words<4>;

    QUERN_DEVICE static int right_column() { return lane() % 16; }

    QUERN_DEVICE static Left load_left(const uint16_t* block, int stride) {
        return view<Left>(block + lane() % 16 * stride + lane() / 16 * 8);
    }

    QUERN_DEVICE static Left fetch_left(const uint16_t* block, int stride) { return load_left(block, stride); }
    QUERN_DEVICE static Right load_right(const uint16_t* block, int stride) { return load_left(block, stride); }

    QUERN_DEVICE static Right load_right_transposed(const uint16_t* block, int stride) {
        return gather<4>(block + lane() / 16 * 8 * stride + lane() % 16, stride);
    }

    template <Half format>
    QUERN_DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
        sums = Instructions::template wmma<format>(right, left, sums);
    }

    template <Half format>
    QUERN_DEVICE static Left as_left(const Sums& sums) {
        return narrow<format>(sums);
    }

    QUERN_DEVICE static Words<8> multiply_lines(const Words<4>* left, const Words<4>* right) {
        const auto part = [](const Words<4>* lines) { return (&view<Words<2>>(lines + lane() % 16))[lane() / 16]; };
        return Instructions::wmma_bytes(part(right), part(left));
    }

    QUERN_DEVICE static void multiply_codes(Words<8>& sums, const Left& left, const Right& right) {
        sums = Instructions::wmma_bytes(half_of<0>(right), half_of<0>(left), sums);
        sums = Instructions::wmma_bytes(half_of<1>(right), half_of<1>(left), sums);
    }

    QUERN_DEVICE static void finish_now(Sums& sums) { Instructions::finish_now(sums); }
};

}  // namespace quern::gpu
