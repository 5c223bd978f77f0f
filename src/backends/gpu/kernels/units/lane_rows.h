#pragma once

#include "backends/gpu/kernels/pairs.h"

namespace quern::gpu {

/// What the units share in which lane l has row l % 16: all of its sums with 16 lanes, and with 32 those of columns
/// 8 (l / 16) onwards. The left operand is that row whole.
template <int lane_count>
struct LaneRows {
    static constexpr int lanes = lane_count;
    static constexpr int values = 256 / lanes;
    static constexpr int run = 8;
    static constexpr int sides = 1;
    static constexpr int row_lanes = lanes / 16;

    using Sums = Floats<values>;
    using Left = Words<8>;
    using Pairs = PlainPairs;

    QUERN_DEVICE static int lane() { return thread_index() % lanes; }
    QUERN_DEVICE static int warp() { return thread_index() / lanes; }
    QUERN_DEVICE static unsigned unhoisted_thread() { return unhoisted(thread_index()); }
    template <class T>
    QUERN_DEVICE static T unhoisted_by(T value, int /*counter*/) {
        return value;
    }
    static constexpr int side(int /*i*/) { return 0; }
    QUERN_DEVICE static int side_row(int /*side*/) { return lane() % 16; }
    QUERN_DEVICE static int row(int /*i*/) { return lane() % 16; }
    QUERN_DEVICE static int column(int i) { return lane() / 16 * 8 + i; }

    QUERN_DEVICE static Words<values> sums_of(uint32_t value) {
        Words<values> sums;
        QUERN_UNROLL
        for (uint32_t& sum : sums.at) sum = value;
        return sums;
    }
    QUERN_DEVICE static void finish_now(Sums& /*sums*/) {}

    template <class Join>
    QUERN_DEVICE static float join_row(float value, Join join) {
        return lanes == 16 ? value : join(value, shuffle_xor(value, 16));
    }

    QUERN_DEVICE static Left load_left(const uint16_t* block, int stride) {
        return view<Left>(block + row(0) * stride);
    }

    template <Half format>
    QUERN_DEVICE static Left as_left(const Sums& sums) {
        const Words<values / 2> lane_pairs = narrow<format>(sums);
        if constexpr (lanes == 16) {
            return lane_pairs;
        } else {
            Left whole;
            QUERN_UNROLL
            for (int i = 0; i < 4; ++i) {
                const uint32_t other = shuffle_xor(lane_pairs.at[i], 16);
                whole.at[i] = lane() < 16 ? lane_pairs.at[i] : other;
                whole.at[i + 4] = lane() < 16 ? other : lane_pairs.at[i];
            }
            return whole;
        }
    }

    /// Values that lie `stride` apart, in pairs.
    template <int count>
    QUERN_DEVICE static Words<count> gather(const uint16_t* first, int stride) {
        Words<count> pairs;
        QUERN_UNROLL
        for (int i = 0; i < count; ++i)
            pairs.at[i] = first[2 * i * stride] | uint32_t{first[(2 * i + 1) * stride]} << 16;
        return pairs;
    }
};

}  // namespace quern::gpu
